"""Accelerate's `Accelerator`, with amp in the place of its mixed precision."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain, filterfalse
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from amp import frontend
from amp.casting import disable_casts, lists_active
from amp.integrations._packages import require
from amp.integrations._run import Run, trained_by
from amp.kernels.formats import HALF_DTYPES
from amp.optim.engine import Engine, engine_of
from amp.optim.prepared import behind_proxies

require("accelerate", "1.16", extra="accelerate")

import accelerate  # noqa: E402

from amp.integrations import _accelerate_limits as limits  # noqa: E402
from amp.integrations._accelerate_optimizer import AmpOptimizer  # noqa: E402

__all__ = ["Accelerator"]

# Not scaler.pt, which a run without amp would try to load into a GradScaler.
_FILE = "amp.pt"


class _Run(Run):
    state_name = _FILE
    to_choose_optimizer = (
        "Name those to update with `with amp.scale_loss(loss, [optimizer]) as scaled: "
        "scaled.backward()`, or freeze the weights of the others first"
    )


class Accelerator(accelerate.Accelerator):
    """`amp` holds the arguments of `amp.initialize`, which `prepare` calls. None leaves amp out.

    docs/integrations.md has the rest.
    """

    def __init__(self, *args: Any, amp: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._amp_options = _checked_options(amp)
        self._amp_run = _Run(self._amp_options or {})
        if amp is not None:
            given = inspect.signature(accelerate.Accelerator).bind(*args, **kwargs)
            limits.check_arguments(given.arguments)
        elif lists_active():
            warnings.warn(
                "This run has amp=None, but an earlier one has left O1's casts on. They would make "
                "it compute in half with no loss scale. Call amp.reset() first.",
                stacklevel=2,
            )
        super().__init__(*args, **kwargs)
        if amp is not None:
            limits.check_state(self, amp)
            self.register_save_state_pre_hook(self._before_save)
            self.register_load_state_pre_hook(self._before_load)

    # ---- preparing ----

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """As Accelerate's. amp comes before DDP, and after FSDP."""
        if self._amp_options is None:
            return super().prepare(*args, device_placement=device_placement)
        placements = zip(args, chain(device_placement or (), [None] * len(args)), strict=False)
        models = {each: places for each, places in placements if isinstance(each, nn.Module)}
        optimizers = [each for each in args if isinstance(each, torch.optim.Optimizer)]
        for optimizer in optimizers:
            limits.check_optimizer(behind_proxies(optimizer))
        for model in models:
            limits.check_model(model)
            self._follow_sharding(model)
        if not self.is_fsdp2:
            self._initialize(models, optimizers)
            return super().prepare(*args, device_placement=device_placement)
        for model in models:
            self._widen_for_sharding(model)
        prepared = super().prepare(*args, device_placement=device_placement)
        given_back = prepared if args[1:] else [prepared]
        self._initialize({each: False for each in given_back if isinstance(each, nn.Module)})
        return prepared

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if self._amp_options is not None:
            limits.check_model(model)
            if not evaluation_mode:
                self._follow_sharding(model)
            # One that FSDP may yet shard has to stay in fp32 for that.
            if limits.is_fully_sharded(model) or not self.is_fsdp2:
                self._initialize({model: device_placement})
        return super().prepare_model(model, device_placement, evaluation_mode)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if self._amp_options is None:
            return super().prepare_optimizer(optimizer, device_placement)
        limits.check_optimizer(behind_proxies(optimizer))
        if not self.is_fsdp2:
            self._initialize({}, [optimizer])
        # Accelerate moves the state through a state_dict, which would copy the masters for nothing.
        wrapper = super().prepare_optimizer(optimizer, bool(optimizer.state) and device_placement)
        wrapper.__class__, wrapper.amp_run = AmpOptimizer, self._amp_run
        return wrapper

    def free_memory(self, *objects: Any) -> Any:
        self._amp_run.retire_optimizers()
        return super().free_memory(*objects)

    def _initialize(
        self, models: Mapping[nn.Module, bool | None], optimizers: Sequence[Any] = ()
    ) -> None:
        """Give amp the new ones of these, where `models` maps each to its device placement."""
        # FSDP goes around torch.compile, so there the compiled model is the root unit.
        bare = {
            self.unwrap_model(m, keep_torch_compile=self.is_fsdp2): p for m, p in models.items()
        }
        run = self._amp_run
        new = [model for model in bare if model not in run.models]
        everyone = dict.fromkeys(map(behind_proxies, (*self._optimizers, *optimizers)))
        waiting = [each for each in everyone if engine_of(each) is None]
        for optimizer in waiting:
            # bitsandbytes looks up a weight's own options by identity, which a master lacks.
            if hasattr(optimizer, "check_overrides"):
                optimizer.check_overrides()
        if new:
            for model in new:
                self._place(model, bare[model])
            own = [each for each in waiting if trained_by(each, new)]
            afresh = not (self._models or self._optimizers)
            run.add_models(new, own, afresh)
            if afresh:
                run.keep_only(bare)
        for optimizer in filterfalse(run.has_optimizer, everyone):
            if trained_by(optimizer, run.models):
                run.add_optimizer(optimizer)

    def _place(self, model: nn.Module, asked: bool | None) -> None:
        """Ahead of Accelerate, since "auto" chooses by the device."""
        is_placed = getattr(model, "hf_device_map", None) or limits.is_fully_sharded(model)
        if (self.device_placement if asked is None else asked) and not is_placed:
            model.to(self.device)

    def _follow_sharding(self, model: nn.Module) -> None:
        """Treat a model from `fully_shard` as the plugin's. Accelerate would put DDP around it."""
        if limits.is_fully_sharded(model) and not self.is_fsdp2:
            self.state: Any = copy.copy(self.state)  # which is shared by every Accelerator
            self.state.distributed_type = accelerate.DistributedType.FSDP
            self.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
                fsdp_version=2, state_dict_type="FULL_STATE_DICT"
            )

    def _widen_for_sharding(self, model: nn.Module) -> None:
        """The shards will be the masters."""
        options = self._amp_options or {}
        has_masters = options.get("master_weights", options.get("opt_level") != "O3")
        if has_masters is not False and not limits.is_fully_sharded(model):
            for param in model.parameters():
                if param.requires_grad and param.dtype in HALF_DTYPES:
                    param.data = param.data.float()

    # ---- a step ----

    def backward(self, loss: Tensor, *, loss_id: int = 0, **kwargs: Any) -> None:
        """As Accelerate's, inside `amp.scale_loss`. `loss_id` chooses one of `num_losses`."""
        if self._amp_options is None:
            super().backward(loss, **kwargs)
            return
        run = self._amp_run
        if not (run.models and self._optimizers):
            raise RuntimeError(
                "amp needs the model and its optimizer before a backward. Call "
                "`model, optimizer = accelerator.prepare(model, optimizer)` first."
            )
        for optimizer in filterfalse(run.has_optimizer, map(behind_proxies, self._optimizers)):
            run.add_optimizer(optimizer)  # its model has not come, so it has none
        loss = loss / self.gradient_accumulation_steps
        # The scale moves once for a whole step, as a GradScaler's does.
        with run.scale_loss(loss, loss_id, puts_off_check=not self.sync_gradients) as scaled:
            scaled.backward(**kwargs)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """Clips the true gradients. For whole optimizers and the L2 norm, their updates do that."""
        if self._amp_options is None:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        parameters = _listed(parameters)
        engines = self._engines_with(parameters)
        held = chain.from_iterable(engine.table.weights for engine in engines)
        if engines and norm_type == 2 and max_norm > 0 and _trained(held) == _trained(parameters):
            return frontend.clip_grad_norm_([engine.optimizer for engine in engines], max_norm)
        true = self._with_true_gradients(parameters)
        return self._clip_grad_norm_dtensor_aware(true, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        if self._amp_options is None:
            super().clip_grad_value_(parameters, clip_value)
        else:
            nn.utils.clip_grad_value_(self._with_true_gradients(_listed(parameters)), clip_value)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """`backward` has done that, but not to the `.grad` of a weight with an fp32 master."""
        super().unscale_gradients(optimizer)
        if any(engine.has_full_masters for engine in self._amp_run.engines):
            warnings.warn(
                "unscale_gradients() cannot make true gradients of the model's half ones. Use "
                "those of amp.master_params(optimizer), or clip with accelerator.clip_grad_norm_.",
                stacklevel=2,
            )

    def _engines_with(self, parameters: list[Tensor]) -> list[Engine]:
        self._amp_run.notice_readers()  # before the caller's use of the gradients hides theirs
        ids = set(map(id, parameters))
        return [engine for engine in self._amp_run.engines if not ids.isdisjoint(engine.table.ids)]

    def _with_true_gradients(self, parameters: list[Tensor]) -> list[Tensor]:
        """A weight's master in its place, since the half gradient behind one stays scaled."""
        masters: dict[int, Tensor] = {}
        for engine in self._engines_with(parameters):
            engine.expose()
            masters.update(zip(map(id, engine.table.weights), engine.table.params, strict=True))
        return list(map(masters.get, map(id, parameters), parameters))

    @contextmanager
    def autocast(self, autocast_handler: Any = None) -> Iterator[None]:
        """A prepared model needs none. With `enabled=False` it is `amp.disable_casts()`."""
        is_off = self._amp_options is not None and not getattr(autocast_handler, "enabled", True)
        with super().autocast(autocast_handler), disable_casts() if is_off else nullcontext():
            yield

    # ---- logs and checkpoints ----

    def log(self, values: dict[str, Any], step: int | None = None, log_kwargs: Any = None) -> None:
        """As Accelerate's, and adds `amp/loss_scale` and `amp/skipped_steps`."""
        super().log(
            {**self._amp_figures(), **values} if self.trackers else values, step, log_kwargs
        )

    def _amp_figures(self) -> dict[str, float]:
        figures = self._amp_run.metrics() if self._amp_run.engines else {}
        return {name: torch.as_tensor(value).item() for name, value in figures.items()}

    def register_for_checkpointing(self, *objects: Any) -> None:
        averages = (each for each in objects if isinstance(each, frontend.EMA))
        if any(limits.is_fully_sharded(average.model) for average in averages):
            raise ValueError(
                "The average of a sharded model is sharded too, and Accelerate would save only the "
                "first rank's part. Save average.state_dict() with torch.distributed.checkpoint."
            )
        super().register_for_checkpointing(*objects)

    def _before_save(self, models: Any, weights: Any, folder: str) -> None:
        on_each_node = self.project_configuration.save_on_each_node
        if self.is_local_main_process if on_each_node else self.is_main_process:
            self._save_amp(folder)

    def _before_load(self, models: Any, folder: str) -> None:
        self._load_amp(folder)

    def _save_amp(self, folder: str) -> None:
        torch.save(self._amp_run.state_dict(), Path(folder, _FILE))

    def _load_amp(self, folder: str) -> None:
        """A run without amp has left a GradScaler's state, or none."""
        if (path := Path(folder, _FILE)).exists():
            self._amp_run.load_state_dict(torch.load(path, weights_only=True))
        elif (path := Path(folder, accelerate.utils.SCALER_NAME)).exists():
            frontend.load_state_dict(torch.load(path, weights_only=True))


def _checked_options(options: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if options is None:
        return None
    if not isinstance(options, Mapping):
        raise TypeError(
            "amp must be a dict of amp.initialize's arguments, such as {'opt_level': 'auto'}, "
            f"not {options!r}."
        )
    try:
        inspect.signature(frontend.initialize).bind([], [], **options)
    except TypeError as error:
        raise TypeError(f"amp= goes to amp.initialize, which {error}.") from None
    # Accelerate's models give fp32, and code that follows relies on that.
    return {"cast_model_outputs": torch.float32, **options}


def _trained(parameters: Iterable[Tensor]) -> set[int]:
    return set(map(id, filter(attrgetter("requires_grad"), parameters)))


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)
