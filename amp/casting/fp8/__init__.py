"""Linear layers that multiply in fp8.

- planning: `Fp8`, and which layers it takes; roles: the heads and routers that it leaves
- layers: the forward that such a layer gets, which decides for each call
- devices: where fp8 runs, and the warning where it does not
- linear: the three products
"""
