"""transformers' `Trainer` on amp's `Accelerator`, and a mixin that does the same for a subclass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from amp.integrations._packages import require

require("transformers", "5.27", extra="transformers")
require("accelerate", "1.16", extra="transformers")

import transformers  # noqa: E402

from amp.integrations import _accelerate_limits as limits  # noqa: E402
from amp.integrations._turns import Turn  # noqa: E402
from amp.integrations.accelerate import Accelerator  # noqa: E402

__all__ = ["Trainer", "TrainerMixin"]

if TYPE_CHECKING:
    _Base: Any
else:
    _Base = object


class TrainerMixin(_Base):
    """Gives a subclass of transformers' `Trainer` the argument `amp`. Name it first:

    class MyTrainer(TrainerMixin, trl.SFTTrainer): ...

    `amp` holds the arguments of `amp.initialize`, and None leaves amp out.
    """

    def __init__(self, *args: Any, amp: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._amp_options, self._amp_is_running = amp, False
        # Ahead of a subclass, which may adapt the model and tokenize a whole data set.
        for given in (*args, *kwargs.values()) if amp is not None else ():
            if isinstance(given, transformers.TrainingArguments):
                _check_arguments(given)
        with self._running():  # TRL prepares a reference model here
            super().__init__(*args, **kwargs)
        if amp is not None:
            _check_model(self.model)
            self.accelerator._follow_sharding(self.model)
            self.is_fsdp_enabled = self.accelerator.is_fsdp2

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        self._accelerator_args = super()._build_accelerator_args(**kwargs)
        if self._amp_options is not None:
            _check_arguments(self.args)
            limits.check_arguments(self._accelerator_args)
        return self._accelerator_args

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        options = self._amp_options
        if isinstance(options, Mapping):
            # The labels are among the model's inputs, and must not be rounded.
            options = {"cast_model_inputs": False, **options}
            limits.check_accumulation(options, self.args.gradient_accumulation_steps)
        self.accelerator: Any = Accelerator(**self._accelerator_args, amp=options)
        self.accelerator._amp_run.takes_turns = True

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None:  # transformers forgets the last one only after it has resumed
            self.accelerator._optimizers.clear()
        try:
            with self._running():
                return super().train(*args, **kwargs)
        finally:  # another Trainer may have the model next
            self.accelerator._amp_run.retire_optimizers()

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._running():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._running():
            return super().predict(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._running():  # a subclass's `evaluate` may come straight here
            return super().evaluation_loop(*args, **kwargs)

    @contextmanager
    def _running(self) -> Iterator[None]:
        if self._amp_is_running or self._amp_options is None:
            yield
            return
        run = self.accelerator._amp_run if hasattr(self, "accelerator") else None
        turn, self._amp_is_running = Turn(run and run.policy), True
        try:
            if run is not None:
                run.come_back()
            yield
        finally:
            self._amp_is_running = False
            turn.end()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        for engine in self.accelerator._amp_run.engines:
            if engine.options.update_in_backward and self.args.max_grad_norm > 0:
                engine.clip(self.args.max_grad_norm)  # the Trainer's own clip comes too late
        return super().training_step(*args, **kwargs)

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> Any:
        if self._amp_options is None or self.is_fsdp_enabled:
            return super()._wrap_model(model, training, dataloader)
        has_ddp = any(isinstance(m, nn.parallel.DistributedDataParallel) for m in model.modules())
        if training and not has_ddp:
            # After an `evaluate`, Accelerate takes the model for prepared, and leaves DDP out.
            model, self.model._is_accelerate_prepared = self.model, False
        wrapped = super()._wrap_model(model, training, dataloader)
        if wrapped is not self.model:  # as in DataParallel, and then `prepare` does not see it
            self.accelerator._initialize({self.model: False})
        return wrapped

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self.accelerator._amp_figures())
        super().log(logs, *args, **kwargs)

    def _save_scaler(self, output_dir: str) -> None:
        if self._amp_options is None:
            super()._save_scaler(output_dir)
        elif self.args.should_save:
            self.accelerator._save_amp(output_dir)

    def _load_scaler(self, checkpoint: str | None) -> None:
        if self._amp_options is None:
            super()._load_scaler(checkpoint)
        elif checkpoint is not None:
            self.accelerator._load_amp(checkpoint)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._loading_masters():
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        with self._loading_masters():
            super()._load_best_model()

    @contextmanager
    def _loading_masters(self) -> Iterator[None]:
        """So that a file's fp32 values arrive whole, also in a model that was built in half."""
        model: Any = self.model
        if self._amp_options is None or self.is_fsdp_enabled:
            yield
            return
        self.accelerator._initialize({model: None})
        if hasattr(model, "active_peft_config"):  # peft would make fp32 of the half weights
            model.load_adapter = partial(model.load_adapter, autocast_adapter_dtype=False)
        try:
            yield
        finally:
            vars(model).pop("load_adapter", None)


class Trainer(TrainerMixin, transformers.Trainer):
    """`Trainer(model, args, ..., amp={"opt_level": "auto"})`. See docs/integrations.md."""


def _check_arguments(args: transformers.TrainingArguments) -> None:
    for name in ("bf16", "fp16", "bf16_full_eval", "fp16_full_eval"):
        if getattr(args, name):
            by_default = " (TRL's configs turn it on by default)" if name == "bf16" else ""
            raise ValueError(
                f"The Trainer's own mixed precision is on, and amp takes its place. Set {name}="
                f"False in {type(args).__name__}{by_default}, and choose the dtype with "
                f"amp={{'half_dtype': '{name[:4]}'}}."
            )
    if args.deepspeed:
        raise ValueError(
            "amp cannot run beside DeepSpeed, which scales and steps by itself. Remove deepspeed= "
            f"from {type(args).__name__}, and shard with fsdp=True."
        )
    if args.fsdp:
        limits.check_fsdp_version(int((args.fsdp_plugin_args or {}).get("fsdp_version", 1)))
    if (optim := getattr(args.optim, "value", args.optim)).endswith(("lomo", "layerwise")):
        raise ValueError(
            f"optim={optim!r} updates during backward, before amp has unscaled or checked a "
            "gradient. Choose an optim that updates in step()."
        )


def _check_model(model: nn.Module) -> None:
    limits.check_model(model)
    if getattr(model, "is_distributed_loading_by_transformers", False):
        raise ValueError(
            "amp does not follow a model that from_pretrained has sharded. Load it without "
            "distributed_config, and set fsdp=True in the TrainingArguments."
        )
