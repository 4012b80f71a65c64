"""Many processes, on torch's own engines. docs/distributed.md is the manual.

- groups: the few collectives that the rest is written with
- agreement: the one collective of a step
- ddp: follows torch's DistributedDataParallel
- fsdp: follows `fully_shard`; `held` looks after the sums that it holds back
- zero: what the ZeRO levels share; `owners` is level 1, `shards` levels 2 and 3
- checkpoint: sharded checkpoints; `saves` knows their folders

FSDP and DTensor take a second to import, so the functions that need them import them.
"""

from amp.distributed.ddp import follow

__all__ = ["follow"]
