"""What every framework needs: models and optimizers that come one by one, figures and state."""

from __future__ import annotations

import warnings
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn

import amp
from amp.distributed.fsdp import ShardPeers
from amp.frontend import checkpoint
from amp.integrations._turns import Setup
from amp.optim.engine import Engine, engine_of, known
from amp.optim.masters import master_of, weight_of
from amp.policy import Policy, resolve

STATE_VERSION = 1
_CONVERTS = "half_dtype", "cast_model_type", "master_weights", "keep_batchnorm_fp32"
_SELECTS = "keep_fp32", "fp8"

_runs: WeakSet[Run] = WeakSet()


class Run:
    """It keeps no model or optimizer alive, and a copy has only the options and the state."""

    # The framework's words in three messages.
    state_name: ClassVar[str]
    to_choose_optimizer: ClassVar[str]
    other_true_gradients: ClassVar[str] = ""

    def __init__(self, options: Mapping[str, Any], state: Mapping[str, Any] | None = None) -> None:
        self.options = options
        self.policy: Policy | None = None
        self.steps = 0
        self.skips: Any = 0  # on the device, once there has been a step
        self._waiting_state = dict(state or {})  # for as long as amp's scalers are not ours
        self._is_live = False
        self.takes_turns = False  # and so leaves the scale of other runs as it was
        self._setup: Setup | None = None
        self._policies: list[Policy | None] = []  # one for each `initialize`
        self._models: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self._optimizers: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._passes = 0  # since the last step
        self._have_stepped: set[int] = set()  # engines, since the last pass
        self._has_put_off_check = self._has_warned = False
        _runs.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.options, self.state_dict())

    @property
    def models(self) -> list[nn.Module]:
        return list(self._models.values())

    @property
    def engines(self) -> list[Engine]:
        return list(filter(None, map(engine_of, self._optimizers.values())))

    # ---- set-up ----

    def add_models(
        self,
        models: Sequence[nn.Module],
        optimizers: Sequence[Any] = (),
        afresh: bool = False,
        **defaults: Any,
    ) -> None:
        """For models that are on their device. Unless `afresh`, the scale and the counts go on."""
        self._check_not_in_training(models)
        state, was_live = {} if afresh and self._is_live else self.state_dict(), self._is_live
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "max_grad_norm has no effect here: no optimizer")
            if self._is_live or self.takes_turns:
                warnings.filterwarnings("ignore", "Earlier .* call starts their loss scale afresh")
            amp.initialize(list(models), list(optimizers), **{**defaults, **self.options})
        self.policy, self._is_live = amp._amp_state.opt_properties, True
        self._setup, self._policies = Setup(), [*self._policies, self.policy]
        self._models.update({id(model): model for model in models})
        if not state:
            self.steps = self.skips = 0
        elif was_live:  # the earlier models keep their cures
            checkpoint.load_into(amp._amp_state.loss_scalers, state["amp"])
        else:
            self.load_state_dict(state)

    def _check_not_in_training(self, models: Sequence[nn.Module]) -> None:
        """A Trainer has optimizers only while it trains."""
        weights = [weight for model in models for weight in model.parameters()]
        for other in [run for run in _runs if run.takes_turns]:
            shares = any(not e.table.ids.isdisjoint(map(id, weights)) for e in other.engines)
            if shares and not self._converts_like(other, {weight.device for weight in weights}):
                raise ValueError(
                    "Another Trainer is training these weights, and these options would convert "
                    "them under it. Pass the same opt_level, dtype, master_weights, keep_fp32 and "
                    "fp8, or a copy of the model."
                )

    def _converts_like(self, other: Run, devices: Iterable[torch.device]) -> bool:
        ours, theirs = ([run.options.get(key) or None for key in _SELECTS] for run in (self, other))
        given = {key: self.options.get(key) for key in _CONVERTS}
        policy = resolve(self.options.get("opt_level", "O1"), lambda _: None, devices, **given)
        return ours == theirs and policy.converts_like(other.policy or policy)

    def add_optimizer(self, optimizer: Any) -> None:
        """Once its models have been added, or for one of loose tensors, any model."""
        if (engine := engine_of(optimizer)) is not None:
            masters = engine.gradients.table.master_at.values()
            if any(master_of(master.weight) is not master for master in masters):
                raise RuntimeError(
                    "The model has been at another opt_level since this optimizer last ran, and "
                    "has other masters now. Build a new optimizer, and load this one's state."
                )
            engine.enlist()
        else:
            models = trained_by(optimizer, self.models) or self.models
            amp.prepare_optimizer(optimizer, _Beside(models, optimizer))
        self._optimizers[id(optimizer)] = optimizer

    def come_back(self) -> None:
        """Other runs may have had the process since, or even these models."""
        if self._setup is None:
            return
        self._setup.restore()
        own = set(map(id, self._policies))
        if taken := [model for model in self.models if id(known.policy_of(model)) not in own]:
            self.add_models(taken)

    def keep_only(self, models: Container[nn.Module]) -> None:
        """The others' cures no longer belong in a checkpoint."""
        self._models = WeakValueDictionary({id(m): m for m in self.models if m in models})

    def has_optimizer(self, optimizer: Any) -> bool:
        return id(optimizer) in self._optimizers

    def retire_optimizers(self) -> None:
        """Or they would share the gradients with their successors for as long as they live."""
        for engine in self.engines:
            engine.retire()
        self._optimizers.clear()

    # ---- state and figures ----

    def state_dict(self) -> dict[str, Any]:
        if not self._is_live:
            return self._waiting_state
        counts = {"steps": self.steps, "skipped_steps": int(self.skips)}
        return {"version": STATE_VERSION, "amp": checkpoint.state_for(self.models), **counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state and state.get("version") != STATE_VERSION:
            raise ValueError(
                f"{self.state_name} has format version {state.get('version')!r}, and this amp "
                f"reads version {STATE_VERSION}. Upgrade amp-torch; nothing was loaded."
            )
        if not self._is_live:
            self._waiting_state = dict(state)
        elif state:
            checkpoint.load_for(self.models, state["amp"])
            self.steps, self.skips = state["steps"], state["skipped_steps"]

    def metrics(self) -> dict[str, Any]:
        """Reading them waits for the device."""
        scales = [scaler.scale for scaler in amp._amp_state.loss_scalers]
        return {**numbered("amp/loss_scale", scales), "amp/skipped_steps": self.skips}

    # ---- a step ----

    def scale_loss(
        self, loss: Tensor, loss_id: int, puts_off_check: bool = False
    ) -> AbstractContextManager[Tensor]:
        self.notice_readers()
        engines = self.engines
        optimizers = [e.optimizer for e in (self._owners(engines) if engines[1:] else engines)]
        self._passes, self._has_put_off_check = self._passes + 1, puts_off_check
        self._have_stepped.clear()
        if not optimizers:
            return nullcontext(loss)
        return amp.scale_loss(loss, optimizers, loss_id, delay_overflow_check=puts_off_check)

    def _owners(self, engines: list[Engine]) -> list[Engine]:
        """No framework says whose a loss is, so it counts for all that it may belong to."""
        owners = [engine for engine in engines if not engine.is_frozen] or engines
        if owners[1:] and owners[0].options.update_in_backward:
            raise RuntimeError(
                "update_in_backward=True cannot know which of several optimizers this loss should "
                f"update. {self.to_choose_optimizer}, or use one optimizer, or omit "
                "update_in_backward."
            )
        if self.policy is not None and not self.policy.dynamic:
            # With no scale, the inf of a skipped step would be found again in what it left behind.
            owners = [e for e in owners if e.awaits_step or not e.has_gradients] or owners
        for engine in filter(self._starts_afresh, owners):  # whatever has overflowed
            if engine.peers is not None:
                engine.measure()  # so that every rank's scaler hears the same
            engine.discard()
        return owners

    def _starts_afresh(self, engine: Engine) -> bool:
        """In the middle of a step it may only look empty: on this rank, or beside FSDP's sums."""
        peers: Any = engine.peers
        is_partial = isinstance(peers, ShardPeers) or (peers is not None and peers.has_local_sums)
        is_unsure = is_partial or self._has_put_off_check
        return not (is_unsure or id(engine) in self._have_stepped) and is_empty(engine)

    def notice_readers(self) -> None:
        if self._has_warned or not (self.policy and (self.policy.scales_loss or self._passes > 1)):
            return
        if any(engine.awaits_step and engine.halves_were_used for engine in self.engines):
            self._has_warned = True
            warnings.warn(
                "The .grad of a half weight was used, but it is still scaled, or holds only the "
                "last batch. Use the gradients of amp.master_params(optimizer)"
                f"{self.other_true_gradients}.",
                stacklevel=2,
            )

    def count_step(self, engine: Engine) -> None:
        self.steps, self._passes = self.steps + 1, 0
        self._have_stepped.add(id(engine))
        if engine.last.contents.skips:
            self.skips = self.skips + engine.last.overflow.bool()


class _Beside(nn.ModuleList):
    """Lends these models' options to an optimizer, even one of loose tensors like loss weights."""

    def __init__(self, models: Iterable[nn.Module], optimizer: Any) -> None:
        super().__init__(models)
        self.optimizer = optimizer

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        return _weights_of(self.optimizer)


def check_in_backward(options: Mapping[str, Any], setting: str, way_out: str) -> None:
    if options.get("update_in_backward") and options.get("enabled", True):
        raise ValueError(
            f"{setting} needs the gradients after the backward, and update_in_backward=True has "
            f"used them up by then. {way_out}, or omit update_in_backward."
        )


def trained_by(optimizer: Any, models: Iterable[nn.Module]) -> list[nn.Module]:
    held = set(map(id, _weights_of(optimizer)))
    return [model for model in models if not held.isdisjoint(map(id, model.parameters()))]


def is_empty(engine: Engine) -> bool:
    return not (engine.awaits_step and engine.has_gradients)


def numbered(name: str, values: list[Any]) -> dict[str, Any]:
    return {f"{name}_{i}" if values[1:] else name: value for i, value in enumerate(values)}


def _weights_of(optimizer: Any) -> Iterator[Tensor]:
    return (weight_of(param) for group in optimizer.param_groups for param in group["params"])
