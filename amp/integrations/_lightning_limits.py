"""What AmpPrecision refuses at set-up, before it has changed anything."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from amp.integrations._lightning_packages import is_a, overrides
from amp.integrations._run import check_in_backward


def check_strategy(strategy: Any, options: Mapping[str, Any]) -> None:
    if name := _find([strategy], "DeepSpeedStrategy", "ModelParallelStrategy"):
        raise ValueError(
            f"AmpPrecision does not work with {name}. Pass strategy='ddp', or keep the "
            "strategy and replace this plug-in with Lightning's precision=."
        )
    if name := _find([strategy], "DDPStrategy"):
        check_in_backward(options, name, "Pass devices=1")


def check_fit(module: Any, options: Mapping[str, Any]) -> None:
    trainer, callbacks = module.trainer, module.trainer.callbacks
    is_half = options.get("opt_level") in ("auto", "O2", "O3") and options.get("enabled", True)
    if is_half and (name := _find(callbacks, "WeightAveraging", "StochasticWeightAveraging")):
        raise ValueError(
            f"{name} passes its average through the half weights, where small updates "
            "are lost. Use amp.EMA in a callback of your own, or opt_level='O1'."
        )
    if trainer.accumulate_grad_batches > 1:
        check_in_backward(options, "accumulate_grad_batches", "Use larger batches")
    if name := _find(callbacks, "GradientAccumulationScheduler"):
        check_in_backward(options, name, "Use larger batches")
    if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
        check_in_backward(options, "gradient_clip_algorithm='value'", "Clip by norm")
    if overrides(module, "configure_gradient_clipping"):
        check_in_backward(options, "configure_gradient_clipping", "Pass gradient_clip_val")


def check_full_masters(trainer: Any) -> None:
    """This one comes with the optimizers, when the model is converted already."""
    if name := _find(trainer.callbacks, "BaseFinetuning"):
        raise ValueError(
            f"{name} looks for the model's parameters in the optimizer, which holds "
            "their fp32 masters. Use opt_level='auto' in bf16, or opt_level='O1'."
        )


def _find(values: list[Any], *kinds: str) -> str | None:
    return next((type(v).__name__ for v in values for kind in kinds if is_a(v, kind)), None)
