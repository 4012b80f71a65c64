"""Private ops over lists of tensors. On a GPU each is a few launches, however long the list."""

from __future__ import annotations

from typing import Any

import torch

# Numbers travel as kernel arguments here, so nothing is copied to the device.
add_each: Any = torch._foreach_add_
max_each: Any = torch._foreach_max
# With `dtype=`, it sums in that dtype. On a GPU it makes no wide copy, as vector_norm would.
norm_each: Any = torch._foreach_norm

# Tensors of any shapes end to end, and views of such a vector with the shapes of a list.
flatten: Any = torch._C._nn.flatten_dense_tensors
unflatten: Any = torch._C._nn.unflatten_dense_tensors
