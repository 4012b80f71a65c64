"""Sharded checkpoints, by parameter name. docs/distributed.md gives the format."""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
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
from amp.kernels.codes import in_memory_order
from amp.optim import coded
from amp.optim.checkpoint import check_kind
from amp.optim.engine import engine_of
from amp.optim.masters import weight_of
from amp.optim.state import inner_state
from amp.torch_internals.distributed import in_process_group, units_of
from amp.torch_internals.stand_ins import offsets_of
from amp.torch_internals.tensors import is_sharded, local

VERSION = 1
CODED_VERSION = 2  # of a save that has 8-bit moments

T = TypeVar("T")

Directory = str | os.PathLike[str]
# For each 8-bit moment, the shape and strides of its pieces by their offsets.
Layouts = dict[str, dict[tuple[int, ...], tuple[tuple[int, ...], tuple[int, ...]]]]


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

    own, layouts = _add_state(tensors, run)
    pieces: Layouts = {}
    for share in run.from_every_rank(layouts):
        pieces |= {key: pieces.get(key, {}) | found for key, found in share.items()}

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
    if run.engine is not None and run.engine.shares is not None:
        shares = run.engine.shares.squares.tolist()  # new parameters have none yet
        manifest["shares"] = dict(zip(chain(*run.members), shares, strict=False))
    if pieces:
        manifest |= {"version": CODED_VERSION, "pieces": pieces}
    packed = run.together(lambda: _pack(manifest))
    if run.rank == 0:
        tensors["manifest"] = packed

    path = run.on_rank_zero(lambda: saves.begin(Path(directory)))
    with run.calling_torch() as arguments:
        dcp.save({"amp": tensors}, checkpoint_id=path, **arguments)
    run.on_rank_zero(lambda: saves.delete_all_but(path))


# In the manifest, for a value of the optimizer's state that is among the tensors.
_STORED = "<tensor>"


def _add_state(tensors: dict[str, Tensor], run: _Run) -> tuple[dict[str, Any], Layouts]:
    """Add this rank's part of the optimizer's state, and return what the manifest says of it."""
    own: dict[str, dict[str, Any]] = {}
    layouts: Layouts = {}
    for param, stored in inner_state(run.optimizer).items():
        name, values = run.names[weight_of(param)], coded.joined(stored, param)
        own[name] = {k: _STORED if isinstance(v, Tensor) else v for k, v in values.items()}
        for what, value in values.items():
            key = f"optimizer/{name}/{what}"
            if isinstance(value, coded.Coded):
                ((offsets, codes, scales),) = value.pieces
                if codes.numel():
                    layouts[key] = {offsets: (tuple(codes.shape), codes.stride())}
                    flat = in_memory_order(codes, codes), scales
                    tensors.update(zip(_keys_of_piece(key, offsets), flat, strict=True))
            elif isinstance(value, Tensor):
                tensors[key] = value
    return own, layouts


def _keys_of_piece(key: str, offsets: tuple[int, ...]) -> list[str]:
    return [f"{key}/{'_'.join(map(str, offsets))}/{part}" for part in ("codes", "scales")]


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
    if run.engine is not None:
        run.engine.state_format.check(manifest["param_groups"])
    load_scalers = prepare_scalers(manifest)

    sources = {name: f"model/{name}" for name in manifest["shapes"]}
    for name in run.buffers(state) if run.ranks == manifest["ranks"] else ():
        if f"rank{run.rank}/{name}" in reader:
            sources[name] = f"rank{run.rank}/{name}"
    weights = {name: reader.want(source, state[name]) for name, source in sources.items()}
    states = {
        weight: {
            key: reader.want_state(name, key, weight) if _is_stored(value) else value
            for key, value in manifest["state"][name].items()
        }
        for weight in own_weights(optimizer)
        if (name := run.names[weight]) in manifest["state"]
    }
    reader.read()
    for weight in filter(is_sharded, states):  # an optimizer's loader expects DTensors
        found = states[weight].items()
        states[weight] |= {k: part(v, weight) for k, v in found if isinstance(v, coded.Coded)}

    state.update(weights, **manifest["objects"])
    if run.engine is not None:
        held = {weight: state.get(run.names[weight]) for weight in own_weights(optimizer)}
        run.engine.give_masters(w for w in held if w in states or _has_more_bits(held[w], w))
    module.load_state_dict(state)
    load_states(optimizer, manifest["param_groups"], states)
    if run.engine is not None:
        run.engine.resume_rounding(manifest["rounding"])
        if run.engine.shares is not None and (shares := manifest.get("shares")):
            run.engine.shares.load([shares.get(name, 0) for name in chain(*run.members)])
    load_scalers()
    return manifest["extra"]


def _has_more_bits(saved: Any, weight: Tensor) -> bool:
    """Of a frozen weight. Plain SGD leaves no other sign that it had been trained."""
    if weight.requires_grad or type(saved) is not Tensor or saved.dtype == weight.dtype:
        return False
    return not torch.equal(saved, saved.to(weight.dtype).to(saved.dtype))


def _is_stored(value: Any) -> bool:
    return isinstance(value, str) and value == _STORED


class _Reader:
    """Reads the latest whole save into new tensors, so that a failure leaves the run as it was."""

    def __init__(self, directory: Path, run: _Run) -> None:
        self.path, self.run = run.on_rank_zero(lambda: saves.latest(directory)), run
        metadata = run.together(lambda: saves.checked_metadata(self.path, run.rank, run.ranks))
        self.stored: Any = metadata.state_dict_metadata
        self.wanted: dict[str, Tensor] = {}
        self.pieces: Layouts = {}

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

    def want_state(self, name: str, what: str, weight: Tensor) -> Tensor:
        """Of an 8-bit moment, only the pieces that this rank's part of `weight` overlaps."""
        if (key := f"optimizer/{name}/{what}") not in self.pieces:
            return self.want(key, weight)
        own, pieces = (offsets_of(weight), local(weight).shape), []
        for offsets, (shape, strides) in self.pieces[key].items():
            if coded.overlap((offsets, shape), own):
                codes, scales = map(self.want, _keys_of_piece(key, offsets))
                pieces.append((offsets, codes.as_strided(shape, strides), scales))
        return coded.Coded(weight.shape, coded.SIGNED[what], pieces)

    def read(self) -> None:
        import torch.distributed.checkpoint as dcp

        wanted, self.wanted = self.wanted, {}
        with self.run.calling_torch() as arguments:
            dcp.load({"amp": wanted}, checkpoint_id=self.path, **arguments)

    def manifest(self) -> dict[str, Any]:
        packed = self.want("manifest")
        self.read()
        manifest = torch.load(io.BytesIO(bytes(packed.tolist())), "cpu", weights_only=False)
        self.pieces = manifest.get("pieces", {})
        if manifest.get("version") != (CODED_VERSION if self.pieces else VERSION):
            raise ValueError(
                f"{self.path} has format version {manifest.get('version')!r}, and this amp reads "
                f"version {VERSION}, and {CODED_VERSION} with its 'pieces'. Upgrade amp-torch; "
                "nothing was loaded."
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
