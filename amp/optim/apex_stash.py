"""The attributes of Apex's `optimizer._amp_stash` that training scripts read."""

from __future__ import annotations

from typing import Any

from torch import Tensor


class ApexNames:
    """A base class of `Engine`."""

    lazy_init_called = True

    @property
    def already_patched(self: Any) -> bool:
        """Whether the next step will be skipped."""
        return self.skips and bool(self.overflow)

    @property
    def params_have_scaled_gradients(self: Any) -> bool:
        return self.is_scaled

    def _by_group(self: Any, column: list[Tensor], start: int, stop: int) -> list[list[Tensor]]:
        groups: list[list[Tensor]] = [[] for _ in self.table.group_sizes]
        for part in self.table.parts:
            groups[part.group] += column[part.rows] if start <= part.rows.start < stop else ()
        return groups

    @property
    def fp16_groups(self: Any) -> list[list[Tensor]]:
        return self._by_group(self.table.weights, 0, self.table.mastered)

    @property
    def fp32_from_fp16_groups(self: Any) -> list[list[Tensor]]:
        return self._by_group(self.table.params, 0, self.table.mastered)

    @property
    def fp32_from_fp32_groups(self: Any) -> list[list[Tensor]]:
        return self._by_group(self.table.params, self.table.halves, len(self.table.params))

    @property
    def all_fp16_params(self: Any) -> list[Tensor]:
        table = self.table
        return table.weights[: table.mastered if self.options.masters == "full" else table.halves]

    @property
    def all_fp32_from_fp16_params(self: Any) -> list[Tensor]:
        return self.table.params[: self.table.mastered]

    @property
    def all_fp32_params(self: Any) -> list[Tensor]:
        return self.table.params[self.table.halves :]

    all_fp32_from_fp32_params = all_fp32_params
