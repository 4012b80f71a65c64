"""Sharded checkpoints, by parameter name. docs/distributed.md gives the format."""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp import kernels
from amp.distributed import saves
from amp.distributed.agreement import GroupPeers
from amp.distributed.groups import (
    check_alike,
    from_every_rank,
    from_rank,
    home_of,
    sending_from,
    together,
)
from amp.distributed.owners import OwnerPeers
from amp.distributed.tensors import own_weights, part
from amp.distributed.zero import ZeroPeers, group_options, load_states
from amp.optim.checkpoint import check_kind
from amp.optim.engine import engine_of
from amp.optim.masters import weight_of
from amp.optim.state import inner_state
from amp.torch_internals.distributed import in_process_group, units_of
from amp.torch_internals.tensors import is_sharded

VERSION = 1

T = TypeVar("T")

Directory = str | os.PathLike[str]


class _Run:
    """A model and its optimizer, as this rank holds them."""

    def __init__(self, module: nn.Module, optimizer: Any) -> None:
        for unit in units_of([module]):
            unit.reshard()
        self.module, self.optimizer = module, optimizer
        self.names: dict[Tensor, str] = {p: name for name, p in module.named_parameters()}
        self.engine = engine_of(optimizer)
        peers = self.engine and self.engine.peers
        self.elsewhere = set(peers.elsewhere if isinstance(peers, OwnerPeers) else ())
        self.group = _group_of(peers)
        self.rank, self.ranks = (self.group.rank(), self.group.size()) if self.group else (0, 1)
        self.home = peers.device if isinstance(peers, ZeroPeers) else home_of(self.names)

        groups = [[weight_of(p) for p in group["params"]] for group in optimizer.param_groups]
        if isinstance(peers, ZeroPeers):
            groups = peers.all_weights(optimizer)
        if any(weight not in self.names for group in groups for weight in group):
            raise ValueError(
                "The optimizer has a parameter that is not in the model, and a sharded checkpoint "
                "goes by the model's names. Pass a module that holds them all."
            )
        self.members = [[self.names[weight] for weight in group] for group in groups]

    def from_every_rank(self, value: T) -> list[T]:
        return from_every_rank(value, self.group, self.home)

    def together(self, work: Callable[[], T]) -> T:
        return together(work, self.group, self.home)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Every rank waits for it, and gets its result or its error."""
        result: Any = self.together(lambda: None if self.rank else work())
        return self.from_every_rank(result)[0]

    @contextmanager
    def calling_torch(self) -> Iterator[dict[str, Any]]:
        """Gives the arguments that `torch.distributed.checkpoint` needs."""
        with warnings.catch_warnings(), sending_from(self.home, self.group):
            # It warns whenever it runs without a process group, even if told to.
            warnings.filterwarnings("ignore", message="torch.distributed is")
            yield {"process_group": self.group, "no_dist": self.group is None}

    def check_replicas(self, shapes: Mapping[str, Any]) -> None:
        """Of a tensor that is not sharded, one rank's is saved for all."""
        if self.group is None:
            return
        check_alike("The model", list(shapes.items()), self.group, self.home)
        whole = {n: w for w, n in self.names.items() if not is_sharded(w) and w.is_floating_point()}
        norms = kernels.l2norm(list(whole.values())).per_tensor.nan_to_num().tolist()
        for name, *seen in zip(whole, *self.from_every_rank(norms), strict=True):
            if max(seen) - min(seen) > 1e-6 * max(seen):
                warnings.warn(
                    f"{name} differs between the ranks, but the checkpoint keeps only one value. "
                    "For parameters that are not replicas, save each rank's state_dict().",
                    stacklevel=4,
                )
                return

    def buffers(self, state: Mapping[str, Any]) -> dict[str, Tensor]:
        named = self.module.named_buffers(remove_duplicate=False)
        return {
            name: state[name] for name, buffer in named if name in state and not is_sharded(buffer)
        }


def _group_of(peers: Any) -> dist.ProcessGroup | None:
    groups = peers.groups if isinstance(peers, GroupPeers) else ()
    if len(groups) > 1:
        raise NotImplementedError(
            "A sharded checkpoint spans one process group, and this model is spread over several. "
            "Save each rank's model.state_dict() and optimizer.state_dict()."
        )
    return groups[0] if groups else dist.group.WORLD if in_process_group() else None


def save(
    directory: Directory, module: nn.Module, optimizer: Any, entries: Mapping[str, Any]
) -> None:
    """`entries` go into the manifest. The save before this one goes once this one is whole."""
    import torch.distributed.checkpoint as dcp

    run = _Run(module, optimizer)
    state = module.state_dict()
    shapes = {name: tuple(v.shape) for name, v in state.items() if isinstance(v, Tensor)}
    run.check_replicas(shapes)
    tensors = {f"model/{name}": state[name] for name in shapes}
    for name, weight in module.named_parameters(remove_duplicate=False):
        if weight in run.elsewhere:  # its owner has the master
            tensors.pop(f"model/{name}", None)
    # Buffers, such as batch norm's statistics, need not be equal across ranks.
    for name, buffer in run.buffers(state).items():
        tensors[f"model/{name}"] = first = from_rank(buffer, run.group) if run.group else buffer
        if run.rank and not torch.equal(first, buffer):
            tensors[f"rank{run.rank}/{name}"] = buffer

    own: dict[str, dict[str, Any]] = {}
    for param, values in inner_state(optimizer).items():
        name = run.names[weight_of(param)]
        own[name] = {k: _STORED if isinstance(v, Tensor) else v for k, v in values.items()}
        tensors |= {f"optimizer/{name}/{k}": v for k, v in values.items() if isinstance(v, Tensor)}

    groups = zip(optimizer.param_groups, run.members, strict=True)
    rounding = run.engine.rounding_state() if run.engine else None
    manifest = {
        "version": VERSION,
        "ranks": run.ranks,
        "shapes": shapes,
        "objects": {name: value for name, value in state.items() if name not in shapes},
        "param_groups": [{**group_options(group), "params": names} for group, names in groups],
        "state": {n: v for share in run.from_every_rank(own) for n, v in share.items()},
        "rounding": None if rounding is None else rounding.tolist(),
        **entries,
    }
    packed = run.together(lambda: _pack(manifest))
    if run.rank == 0:
        tensors["manifest"] = packed

    path = run.on_rank_zero(lambda: saves.begin(Path(directory)))
    with run.calling_torch() as arguments:
        dcp.save({"amp": tensors}, checkpoint_id=path, **arguments)
    run.on_rank_zero(lambda: saves.delete_all_but(path))


# In the manifest, for a value of the optimizer's state that is among the tensors.
_STORED = "<tensor>"


def load(
    directory: Directory,
    module: nn.Module,
    optimizer: Any,
    prepare_scalers: Callable[[Mapping[str, Any]], Callable[[], None]],
) -> Any:
    """Read and check everything, then load it. Returns the `extra` that was saved.

    `prepare_scalers` checks the manifest's scalers, and returns the function that loads them.
    """
    run = _Run(module, optimizer)
    reader = _Reader(Path(directory), run)
    manifest = reader.manifest()
    state = module.state_dict()
    run.together(lambda: _check_fit(manifest, state, run.members))
    check_kind(run.optimizer, manifest)
    load_scalers = prepare_scalers(manifest)

    sources = {name: f"model/{name}" for name in manifest["shapes"]}
    for name in run.buffers(state) if run.ranks == manifest["ranks"] else ():
        if f"rank{run.rank}/{name}" in reader:
            sources[name] = f"rank{run.rank}/{name}"
    weights = {name: reader.want(source, state[name]) for name, source in sources.items()}
    states = {
        weight: {
            key: reader.want(f"optimizer/{name}/{key}", weight) if _is_stored(value) else value
            for key, value in manifest["state"][name].items()
        }
        for weight in own_weights(optimizer)
        if (name := run.names[weight]) in manifest["state"]
    }
    reader.read()

    state.update(weights, **manifest["objects"])
    module.load_state_dict(state)
    load_states(optimizer, manifest["param_groups"], states)
    if run.engine is not None:
        run.engine.resume_rounding(manifest["rounding"])
    load_scalers()
    return manifest["extra"]


def _is_stored(value: Any) -> bool:
    return isinstance(value, str) and value == _STORED


class _Reader:
    """Reads the latest whole save into new tensors, so that a failure leaves the run as it was."""

    def __init__(self, directory: Path, run: _Run) -> None:
        self.path, self.run = run.on_rank_zero(lambda: saves.latest(directory)), run
        metadata = run.together(lambda: saves.checked_metadata(self.path, run.rank, run.ranks))
        self.stored: Any = metadata.state_dict_metadata
        self.wanted: dict[str, Tensor] = {}

    def __contains__(self, key: str) -> bool:
        return f"amp.{key}" in self.stored

    def want(self, key: str, like: Tensor | None = None) -> Tensor:
        """The tensor that `read` will fill, sharded as `like` if it has that shape."""
        stored = self.stored[f"amp.{key}"]
        dtype = stored.properties.dtype
        if like is not None and like.shape == stored.size and is_sharded(like):
            tensor = torch.empty_like(like, dtype=dtype, requires_grad=False)
        else:
            tensor = part(torch.empty(stored.size, dtype=dtype, device="cpu"), like)
        self.wanted[key] = tensor
        return tensor

    def read(self) -> None:
        import torch.distributed.checkpoint as dcp

        wanted, self.wanted = self.wanted, {}
        with self.run.calling_torch() as arguments:
            dcp.load({"amp": wanted}, checkpoint_id=self.path, **arguments)

    def manifest(self) -> dict[str, Any]:
        packed = self.want("manifest")
        self.read()
        manifest = torch.load(io.BytesIO(bytes(packed.tolist())), "cpu", weights_only=False)
        if manifest.get("version") != VERSION:
            raise ValueError(
                f"{self.path} has format version {manifest.get('version')!r}, and this amp reads "
                f"version {VERSION}. Upgrade amp-torch; nothing was loaded."
            )
        return manifest


def _check_fit(
    manifest: Mapping[str, Any], state: Mapping[str, Any], members: list[list[str]]
) -> None:
    shapes = {name: tuple(v.shape) for name, v in state.items() if isinstance(v, Tensor)}
    for name in (*shapes, *manifest["shapes"]):
        saved, own = manifest["shapes"].get(name, "missing"), shapes.get(name, "missing")
        if saved != own:
            raise ValueError(
                f"{name} is {saved} in the checkpoint and {own} in the model. It was saved from "
                "another model; nothing was loaded."
            )
    saved_members = [sorted(group["params"]) for group in manifest["param_groups"]]
    if saved_members != list(map(sorted, members)):
        raise ValueError(
            f"The checkpoint's parameter groups (of {list(map(len, saved_members))} parameters) "
            f"are not the optimizer's (of {list(map(len, members))}). Build the optimizer as it "
            "was when the checkpoint was saved; nothing was loaded."
        )


def _pack(manifest: Mapping[str, Any]) -> Tensor:
    buffer = io.BytesIO()
    torch.save(manifest, buffer)
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)
