"""Converting a model, its hooks, and the containers that pass through them."""

import copy
import dataclasses
import gc
import pickle
import weakref
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import Mapping
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch import nn

from amp import casting
from amp.casting import cast_floats
from tests.rig import needs_torchscript

F16, F32 = torch.float16, torch.float32


def plan(*models, dtype=F16, **options):
    defaults = {"keep_batchnorm_fp32": True, "output_dtype": F32, "use_lists": False}
    return casting.plan_conversion(models, dtype=dtype, **defaults | options)


def net():
    layers = {"first": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4), "last": nn.Linear(4, 4)}
    return nn.Sequential(OrderedDict(layers))


def dtypes(model):
    return {k: v.dtype for k, v in model.state_dict().items() if v.is_floating_point()}


def fp32_names(model):
    return {name.rpartition(".")[0] for name, dtype in dtypes(model).items() if dtype is F32}


def test_planning_changes_nothing_and_predicts_apply():
    model = net()
    conversion = plan(model)
    assert set(dtypes(model).values()) == {F32}
    assert not model._forward_hooks
    conversion.apply()
    assert [conversion.dtypes[p] for p in model.parameters()] == [F16, F16, F32, F32, F16, F16]
    assert all(p.dtype is conversion.dtypes[p] for p in model.parameters())


def test_identity_strides_ties_and_gradients_are_kept(device):
    model = nn.Sequential(nn.Conv2d(3, 3, 2), nn.Conv2d(3, 3, 2))
    model.to(device, memory_format=torch.channels_last)
    weight = model[1].weight = model[0].weight
    weight.grad, stride, values = torch.ones_like(weight), weight.stride(), weight.detach().clone()
    plan(model).apply()
    assert model[0].weight is model[1].weight is weight
    assert weight.stride() == weight.grad.stride() == stride
    torch.testing.assert_close([weight, weight.grad], [values.half(), torch.ones_like(weight)])
    model(torch.ones(1, 3, 4, 4, device=device)).sum().backward()


def test_buffers_stay_fp32_except_those_of_half_batch_norm():
    model = net()
    model.register_buffer("position", torch.tensor(2049.0))
    plan(model, keep_batchnorm_fp32=False).apply()
    assert model.position.item() == 2049
    assert fp32_names(model) == {""}
    assert model.norm.num_batches_tracked.dtype is torch.int64


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
def test_applying_again_replaces_the_hooks(start, level):
    model, fresh = start("O2", net(), keep_fp32=["last"]), net()
    model = pickle.loads(pickle.dumps(model))
    model.register_forward_hook(lambda *_: None)
    fresh.register_forward_hook(lambda *_: None)
    for converted in (model, fresh):
        start(level, converted)
    for got, want in zip(model.modules(), fresh.modules(), strict=True):
        assert len(got._forward_hooks) == len(want._forward_hooks)
        assert len(got._forward_pre_hooks_with_kwargs) == len(want._forward_pre_hooks)
    x = torch.randn(2, 4)
    assert model(x).dtype is fresh(x).dtype


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_runs_its_own_weights(start, level, clone):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Identity())
    nn.init.ones_(model[0].weight)
    other = clone(start(level, model, keep_fp32=["1"]))
    nn.init.constant_(other[0].weight, 2)
    torch.testing.assert_close(other(torch.ones(1)), torch.tensor([2.0]))
    assert model(torch.ones(1)).item() == 1


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_model_dies_without_the_garbage_collector(start, level):
    start(level)  # The first call imports torch.compile, whose frames linger.
    gc.disable()
    try:
        model = start(level, net(), keep_fp32=["last"])
        model(torch.randn(2, 4)).sum().backward()
        references = [weakref.ref(model), weakref.ref(model.first.weight)]
        del model
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


# ---- keep_fp32 ----


@pytest.mark.parametrize(
    ("selector", "names"),
    [
        (lambda model: "*.la?t", {"0.last"}),
        (lambda model: nn.Linear, {"0.first", "0.last"}),
        (lambda model: model[0], {"0.first", "0.norm", "0.last"}),
    ],
)
def test_selectors(selector, names):
    model = nn.Sequential(net())
    plan(model, keep_batchnorm_fp32=False, keep_fp32=[selector(model)]).apply()
    assert fp32_names(model) == names


def test_a_weight_shared_with_a_kept_module_stays_fp32(start):
    model = net()
    model.last.weight = model.first.weight
    start("O2", model, keep_fp32=["first"])
    assert (model.last.weight.dtype, model.last.bias.dtype) == (F32, F16)
    model(torch.randn(2, 4))


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_a_kept_region_computes_and_trains_in_fp32(start, device, level):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.norm = nn.ModuleList([nn.Linear(4, 4)]), nn.LayerNorm(4)
            nn.init.normal_(self.blocks[0].weight, std=1e5)

        def forward(self, x):
            self.large = self.blocks[0](x)
            return self.norm(self.large)

    def run(model):
        (model(x) * x).sum().backward()
        return model.large, model.blocks[0].weight.grad

    model, x = Net().to(device), torch.randn(3, 4, device=device).half().float()
    want = run(copy.deepcopy(model))
    torch.testing.assert_close(run(start(level, model, keep_fp32=["blocks"])), want, rtol=0, atol=0)


def test_a_wholly_kept_model_gets_unrounded_inputs(start):
    x = torch.tensor([2049.0])
    assert start("O2", nn.Identity(), keep_fp32=[nn.Identity])(x).item() == 2049


def scripted():
    return torch.jit.script(nn.Linear(1, 1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        pytest.param(scripted, {}, TypeError, "TorchScript", marks=needs_torchscript),
        pytest.param(
            lambda: nn.Sequential(scripted()),
            {"keep_fp32": ["0"]},
            TypeError,
            "TorchScript",
            marks=needs_torchscript,
        ),
        (lambda: nn.LazyLinear(1), {}, RuntimeError, "Run one batch"),
        (net, {"keep_fp32": ["frist"]}, ValueError, "'frist' selects no module.*'first'"),
        (net, {"keep_fp32": [nn.Conv2d]}, ValueError, "Conv2d"),
        (net, {"keep_fp32": [nn.ReLU()]}, ValueError, "this ReLU"),
        (net, {"keep_fp32": [torch.ones(1)]}, TypeError, "not a Tensor"),
        (net, {"output_dtype": torch.int8}, TypeError, "cast_model_outputs"),
    ],
)
def test_what_is_refused(make, options, error, message):
    with pytest.raises(error, match=message):
        plan(net(), make(), **options)


# ---- containers ----

Point = namedtuple("Point", "x")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


class Attributes(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.__dict__ = self


class ReadOnly(Mapping):
    def __init__(self, x):
        self.store = {"x": x}

    def __getitem__(self, key):
        return self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return 1


class Single(tuple):
    def __new__(cls, x):
        return super().__new__(cls, [x])


class Boxes:
    def __init__(self, x):
        self.x = x

    def to(self, dtype):
        return Boxes(self.x.to(dtype))


def by_key(container):
    return container["x"]


def by_index(container):
    return container[0]


def by_name(container):
    return container.x


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: [{"x": (x,)}], lambda c: c[0]["x"][0]),
        (lambda x: deque([x], 3), by_index),
        (lambda x: torch.return_types.max((x, x.long())), by_index),
        (Single, by_index),
        (lambda x: defaultdict(list, x=x), by_key),
        (lambda x: UserDict(x=x), by_key),
        (lambda x: MappingProxyType({"x": x}), by_key),
        (ReadOnly, by_key),
        (lambda x: SimpleNamespace(x=x), by_name),
        *[(kind, by_name) for kind in (Point, Frozen, Attributes, Boxes)],
    ],
)
def test_containers_keep_their_type(wrap, unwrap):
    x = torch.ones(2, requires_grad=True) * 2
    container = wrap(x)
    cast = cast_floats(container, F16)
    assert type(cast) is type(container)
    assert unwrap(container) is x
    assert unwrap(cast).dtype is F16
    assert unwrap(cast).requires_grad


def test_what_is_passed_on_untouched():
    layer, loop = nn.Linear(1, 1), []
    loop.append(loop)
    value = ["text", b"raw", range(3), torch.arange(2), torch.ones(1).half(), layer, loop, Frozen]
    assert cast_floats(value, F16) is value
    assert layer.weight.dtype is F32


def test_only_restricts_the_source():
    boxes = Boxes(torch.ones(1).double())
    got = cast_floats([torch.ones(1).half(), boxes.x, boxes], F32, only=F16)
    assert (got[0].dtype, got[1].dtype, got[2]) == (F32, torch.float64, boxes)


def test_the_copies_refer_to_each_other_as_the_originals_do():
    first, second = {"x": torch.ones(1)}, SimpleNamespace()
    first["pair"], second.first, second.itself = (second, second), first, second
    cast = cast_floats(first, F16)
    left, right = cast["pair"]
    assert left is right is left.itself
    assert left.first is cast
    assert (cast["x"].dtype, first["x"].dtype, second.first is first) == (F16, F32, True)


def test_a_cycle_through_a_read_only_mapping_ends():
    mapping = ReadOnly(torch.ones(1))
    mapping.store["x"] = (torch.ones(1), mapping)
    assert cast_floats(mapping, F16)["x"][0].dtype is F16


def test_cast_tensors_die_without_the_garbage_collector():
    gc.disable()
    try:
        reference = weakref.ref(cast_floats([{"x": (torch.ones(1),)}], F16)[0]["x"][0])
        assert reference() is None
    finally:
        gc.enable()


def cross_linked(count):
    dicts = [{"x": torch.ones(1)} for _ in range(count)]
    for one in dicts:
        one.update(enumerate(dicts))
    return dicts[0], count * (count + 1)


def doubled(depth):
    value = (torch.ones(1),)
    for _ in range(depth):
        value = (value, value)
    return value, 2 * depth


@pytest.mark.parametrize("build", [cross_linked, doubled])
def test_the_work_is_linear_in_the_number_of_items(lines_of_amp, build):
    def lines_per_item(size):
        value, items = build(size)
        return lines_of_amp(lambda: cast_floats(value, F16)) / items

    assert lines_per_item(8) <= lines_per_item(4)


# ---- what the hooks cost ----


class Passes(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x, ids=None, *, mask=None, flag=False):
        self.seen = x, ids, mask, flag
        return x


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_the_hooks_run_few_lines_for_plain_tensors(start, lines_of_amp, level, where):
    model, x = start(level, Passes().to(where)), torch.ones(1, device=where)
    casting.reset()
    device_types = ["cpu" if where == "cpu" else "cuda"]
    casting.activate(
        half_dtype=F16, use_lists=level == "O1", widen=False, device_types=device_types
    )
    model(x)
    assert lines_of_amp(lambda: model(x, x.long(), mask=x.double(), flag=True)) <= 30
    *tensors, flag = model.seen
    want = [F16, torch.int64, F16] if level == "O2" else [F32, torch.int64, torch.float64]
    assert ([tensor.dtype for tensor in tensors], flag) == (want, True)


@pytest.mark.parametrize("name", ["CastInputs", "CastOutputs", "ListedForward", "KeepFp32"])
def test_a_hook_loads_from_a_pickle_of_its_name_and_dtype(start, name):
    state = "}X\5\0\0\0dtypectorch\nfloat16\nsb" if "Cast" in name else ""
    hook = pickle.loads(f"\x80\2camp.casting.hooks\n{name}\n)\x81{state}.".encode("latin-1"))
    model = nn.Linear(1, 1)
    hook.attach(model)
    start("O1")
    assert model(torch.ones(1)).dtype is (F32 if name == "KeepFp32" else F16)
