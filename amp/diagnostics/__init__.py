"""Why a run overflows.

Always on:
- outcome: what the host learns of a step, without waiting for the device
- overflow: the line for a skipped step, and the warning for a stuck run

The monitor, in the order in which its data flows:
- layers: the modules of a model, by name
- recorder: which steps are watched, and what is kept
- hooks, trace, weights: what a watched step measures on the device
- sample, history: the same on the host
- attribution: the first place that went non-finite
- advice: what that means, and what to try
- text, page, monitor: what the user sees

For `on_overflow="cure"`:
- probe: the forward of one step, measured as by a trace
"""

from amp.diagnostics.monitor import Monitor

__all__ = ["Monitor"]
