"""`amp.train_step`: one whole step as a function, which can be replayed or repeated.

- decorator: checks the arguments, and joins the rest
- nests: the tensors inside arguments and results
- reach: what else the function can get at; randomness: the generators among that

Replay:
- replay: for each call, whether to run it eagerly, rehearse it, capture it or replay it
- rehearsal: an eager call that is checked for what a replay would not repeat
- surroundings: what a capture has taken for constant
- recording: a captured call; witness: what its ops may do; schedulers: those that it steps
- cuda: streams, the memory pool and the graphs themselves

Overflows:
- retry: repeats a call; buffers: puts those back first
- cure: moves modules to fp32
"""

from amp.stepping.decorator import train_step

__all__ = ["train_step"]
