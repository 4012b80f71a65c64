"""`update_in_backward=True`: weights are updated, and gradients freed, as backward reaches them."""

from amp.optim.in_backward.engine import InBackwardEngine
from amp.optim.in_backward.limits import check
from amp.optim.in_backward.routing import watch

__all__ = ["InBackwardEngine", "check", "watch"]
