"""The process-wide settings that every wrapper reads. Only `patching` writes them."""

from dataclasses import dataclass, field

import torch

HALF_DTYPES = (torch.float16, torch.bfloat16)


@dataclass
class Settings:
    # False turns a wrapper that someone still holds into a plain call of the original.
    installed: bool = False
    # Where the O1 lists apply; empty at every other level.
    list_devices: tuple[str, ...] = ()
    # Whether the wrappers look out for the calls of a model at opt_level="auto".
    auto: bool = False
    # Whether there has been such a model. O1 stands in for its rules, and they return after it.
    had_auto: bool = field(default=False, repr=False)
    half_dtype: torch.dtype = torch.float16
    # The dtypes whose heavy CPU ops compute in fp32, and whether even tiny ones do.
    widened: tuple[torch.dtype, ...] = ()
    widen_small: bool = False
    widen_short_attention: bool = False
    verbose: bool = False
    cache: bool = True
    ban: bool = False
    # No model has been on a CPU yet, so the ops that only a CPU gets wrong are not wrapped.
    awaits_cpu: bool = field(default=False, repr=False)
    # They were installed for a part of an unpickled model, whose root may know better.
    is_guess: bool = field(default=False, repr=False)

    @property
    def has_lists(self) -> bool:
        return self.auto or bool(self.list_devices)


settings = Settings()
