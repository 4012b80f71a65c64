"""O1: which dtype each op runs in, and where and when that holds."""

import pickle
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import linear as early_bound_linear
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from amp import casting
from amp.casting import flags, patching, rules

F16, F32 = torch.float16, torch.float32

HALF_OPS = {
    "operator": lambda x: x @ x,
    "method": lambda x: x.mm(x),
    "keywords": lambda x: F.linear(input=x, weight=x, bias=x[0]),
    "early-bound": lambda x: early_bound_linear(x, x),
    "conv": lambda x: F.conv2d(x[None, None], x[None, None], padding="same"),
    "einsum": lambda x: torch.einsum("ij,jk->ik", [x, x]),
    "tensordot": lambda x: torch.tensordot(x, x, 1),
    "multi_dot": lambda x: torch.linalg.multi_dot([x, x, x]),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], x),
}
FP32_OPS = {
    "square": lambda x: x.square(),
    "special.expm1": lambda x: torch.special.expm1(x),
    "softmax": lambda x: F.softmax(x, -1),
    "softmax, dtype given as None": lambda x: torch.softmax(x, -1, None),
    "sum": lambda x: x.sum(0, True),
    "power": lambda x: x**2 + 2**x,
    "exp": lambda x: torch.exp(x),
    "norm": lambda x: x.norm(),
    "normalize": lambda x: F.normalize(x),
    "rms_norm": lambda x: F.rms_norm(x, (3,), x[0], 1e-5),
    "layer_norm": lambda x: F.layer_norm(x, (3,)),
    "local_response_norm": lambda x: F.local_response_norm(x[None] * 512, 2),
    "interpolate": lambda x: F.interpolate(x[None, None], 5, mode="bilinear"),
    "huber_loss": lambda x: F.huber_loss(x, x.T),
    "cross_entropy": lambda x: F.cross_entropy(x, x),
}


def matrix(device="cpu"):
    return (torch.arange(1.0, 10.0, device=device) / 16).view(3, 3)


def lists_apply():
    return (matrix() @ matrix()).dtype is not F32


@pytest.mark.parametrize("name", HALF_OPS)
def test_half_list(start, device, half, name):
    x = matrix(device)
    want = HALF_OPS[name](x)
    start("O1", half=half)
    torch.testing.assert_close(HALF_OPS[name](x), want.to(half))


@pytest.mark.parametrize("name", FP32_OPS)
def test_fp32_list(start, device, half, name):
    x = matrix(device)
    want = FP32_OPS[name](x)
    start("O1", half=half)
    torch.testing.assert_close(FP32_OPS[name](x.to(half)), want)


def test_what_the_lists_leave_alone(start):
    x, inverse = matrix() + torch.eye(3), torch.linalg.pinv(matrix() + torch.eye(3))
    add, relu = torch.Tensor.add, torch.relu
    start("O1")
    assert (torch.Tensor.add, torch.relu) == (add, relu)
    assert (x.double() @ x.double()).dtype is torch.float64
    assert (x.long() @ x.long()).dtype is torch.int64
    assert F.gelu(x.half()).dtype is x.half().exp_().dtype is F16
    assert x.half().sum(dtype=F16).dtype is x.half().softmax(0, F16).dtype is F16
    assert torch.einsum("bi,bj->bij", x, x).dtype is F32
    assert torch.equal(torch.linalg.pinv(x), inverse)  # It multiplies matrices inside C++.


@pytest.mark.parametrize(("operand", "result"), [(F32, F32), (F16, F32), (F32, F16)])
def test_out_is_written(start, operand, result):
    x = matrix()
    want = x @ x
    start("O1")
    out = torch.empty(0, dtype=result)
    assert torch.mm(x.to(operand), x, out=out) is out
    assert torch.equal(out, want.to(result))


def test_every_listed_name_exists(start):
    start("O1", ban=True)
    missing = {name for name in rules.names_to_wrap() if not patching._places(name)}
    deprecated = {"chain_matmul", "cholesky", "lu_solve", "qr", "svd", "triangular_solve"}
    assert missing <= deprecated


def test_verbose_logs_casts(start, capsys):
    start("O1", verbose=True)
    (matrix() @ matrix().half()).sum()
    lines = capsys.readouterr().out.splitlines()
    assert lines == ["float32 -> float16 (__matmul__)", "float16 -> float32 (sum)"]


def test_legacy_bans(start):
    start("O1", ban=True)
    x = matrix().half()
    with pytest.raises(NotImplementedError, match="with_logits"):
        F.binary_cross_entropy(x, x)
    with pytest.raises(NotImplementedError, match="Use exp,"):
        x.exp_()
    matrix().exp_()
    with casting.disable_casts():
        x.exp_()


# ---- switching on and off ----


def torch_state():
    spaces = (torch, torch.Tensor, F, torch._VF, torch._C._nn, torch.linalg, torch.utils.checkpoint)
    return (
        [{k: id(v) for k, v in vars(space).items() if callable(v)} for space in spaces],
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        torch.is_autocast_cache_enabled(),
        torch.backends.mha.get_fastpath_enabled(),
    )


def test_deactivate_restores_torch(start):
    start("O1")  # Imports torch.compile, which changes torch for its own reasons.
    casting.deactivate()
    before = torch_state()
    casting.register_float_function(torch.Tensor, "sigmoid")
    for level in ("O1", "O2", "O1"):
        start(level)
    kept_mm = torch.mm
    casting.deactivate()
    assert torch_state() == before
    assert kept_mm(matrix(), matrix()).dtype is F32
    with torch.autocast("cpu"):
        assert torch.mm(matrix(), matrix()).dtype is torch.bfloat16


def test_the_latest_call_wins_and_nothing_stacks(start):
    original = torch.mm
    start("O1")
    start("O1", half=torch.bfloat16)
    assert torch.mm.__wrapped__ is original
    assert (matrix() @ matrix()).dtype is torch.bfloat16
    casting.stop_lists()
    assert not casting.lists_active()
    assert not lists_apply()
    assert (matrix().half() @ matrix()).dtype is F32
    casting.reset()
    casting.stop_lists()
    assert torch.mm is original


def test_a_model_may_move_to_the_accelerator_later(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    casting.activate(half_dtype=F16, use_lists=True, widen="auto", device_types=["cpu"])
    assert flags.list_dtype(types.SimpleNamespace(is_cpu=False, is_cuda=True)) is F16
    casting.reset()
    assert not torch.is_autocast_enabled("cuda")


def test_bad_settings_change_nothing(start):
    start("O1")
    with pytest.raises(ValueError, match="widen"):
        start("O2", widen="yes")
    assert lists_apply()


def test_ops_pickle_and_do_not_bind(start):
    held_from_before = F.softplus
    start("O1")
    for op in (F.linear, F.softplus, torch.exp, torch.Tensor.exp, F.local_response_norm):
        assert pickle.loads(pickle.dumps(op)) is op
    assert pickle.loads(pickle.dumps(held_from_before)) is held_from_before
    holder = type("Holder", (), {"act": torch.exp})()
    assert holder.act(torch.zeros(())) == 1
    casting.reset()
    assert pickle.loads(pickle.dumps(holder.act)) is torch.exp


def test_disable_casts_nests_and_survives_exceptions(start):
    @casting.disable_casts()
    def fail():
        with casting.disable_casts():
            pass
        assert not lists_apply()
        raise KeyError

    start("O1")
    with pytest.raises(KeyError):
        fail()
    assert lists_apply()
    with torch.autocast("cpu", enabled=False):
        assert not lists_apply()


def test_switching_inside_disable_casts(start):
    with casting.disable_casts():
        start("O1")
        assert not lists_apply()
    assert lists_apply()
    with casting.disable_casts():
        casting.reset()
    assert not torch.is_autocast_enabled("cpu")


def test_switching_where_it_cannot_last_warns(start):
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="outside the block"):
        start("O1")
    casting.reset()
    torch.set_autocast_enabled("cpu", False)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(start, "O1").result()
        with pytest.warns(UserWarning, match="on that thread"):
            casting.reset()


# ---- threads and processes ----


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_other_threads_cast_too(start):
    def work():
        with casting.disable_casts():
            assert not lists_apply()
        with torch.autocast("cpu", enabled=False):
            assert not lists_apply()
        return lists_apply(), torch.is_autocast_enabled("cpu")

    start("O1")
    assert in_thread(work) == (True, False)
    with casting.disable_casts():
        assert in_thread(lists_apply)


def test_a_thread_that_was_given_only_the_flag_gets_the_dtype(start):
    model = start("O1", nn.Linear(3, 3))

    def like_data_parallel():
        with torch.autocast("cpu"):
            return model(matrix()).dtype, torch.get_autocast_dtype("cpu")

    assert in_thread(like_data_parallel) == (F16, torch.bfloat16)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_loader_workers_do_not_cast(start):
    start("O1")
    loader = DataLoader(
        [0], num_workers=1, collate_fn=lambda _: lists_apply(), multiprocessing_context="fork"
    )
    assert list(loader) == [False]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("where", ["here", "backward uncast", "thread"])
def test_checkpointing_changes_no_gradient(start, device, reentrant, level, where):
    block = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64), nn.Softmax(-1))
    block = start(level, block.to(device), keep_fp32=["2"])
    x, weights = torch.randn(2, 32, 64, device=device)

    def grads(run):
        block.zero_grad()
        y = run(lambda x: block(x @ x.T @ x / 64), x.clone().requires_grad_())
        loss = (y * weights).sum()
        if where == "backward uncast":
            casting.disable_casts()(loss.backward)()
        else:
            loss.backward()
        return [p.grad for p in block.parameters()]

    def checkpointed():
        return grads(lambda f, x: checkpoint(f, x, use_reentrant=reentrant))

    got = in_thread(checkpointed) if where == "thread" else checkpointed()
    torch.testing.assert_close(got, grads(lambda f, x: f(x)), rtol=0, atol=0)


# ---- the weight cache ----


class Repeat(nn.Linear):
    def __init__(self, times, between=None, width=1):
        super().__init__(width, 1, bias=False)
        nn.init.ones_(self.weight)
        self.times, self.between = times, between

    def forward(self, x):
        outputs = []
        for _ in range(self.times):
            outputs.append(super().forward(x))
            if self.between:
                self.between(self.weight)
        return torch.cat(outputs).float()


@pytest.mark.parametrize(("cache", "casts"), [(True, 1), (False, 3)])
def test_a_weight_is_cast_once_per_forward(start, capsys, cache, casts):
    model = start("O1", Repeat(3), verbose=True, cache=cache)
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            model(torch.ones(1).half())
        assert capsys.readouterr().out.count("(linear)") == casts


def test_gradients_of_a_reused_weight_add_up_in_fp32(start):
    model = start("O1", Repeat(512), half=torch.bfloat16)
    model(torch.ones(1)).sum().backward()
    assert model.weight.grad.item() == 512


@pytest.mark.parametrize(
    "write", [lambda w: w.detach().add_(1), lambda w: setattr(w, "data", w.data + 1)]
)
def test_no_stale_weight_within_a_forward(start, write):
    assert start("O1", Repeat(3, write))(torch.ones(1)).tolist() == [1, 2, 3]


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("keep_fp32", [(), ("0",)])
def test_an_interrupted_forward_leaves_nothing_behind(start, error, keep_fp32):
    def interrupt(_):
        raise error

    model = start("O1", nn.Sequential(Repeat(1, interrupt)), keep_fp32=keep_fp32)
    with pytest.raises(error):
        model(torch.ones(1))
    model[0].between = None
    model[0].weight.data.fill_(2)
    assert model(torch.ones(1)).item() == 2
    assert lists_apply()


def test_threads_do_not_share_scopes(start):
    inside, done = threading.Event(), threading.Event()

    def pause(_):
        inside.set()
        done.wait(10)

    model = start("O1", nn.Sequential(Repeat(1, pause)), keep_fp32=["0"])
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(model, torch.ones(1))
        inside.wait(10)
        applied = lists_apply()
        done.set()
        result.result()
    assert applied


# ---- a user's own functions ----


def dtypes(*tensors, extra=()):
    return [t.dtype for t in (*tensors, *extra)]


@pytest.mark.parametrize(
    ("kind", "mixed", "all_half"), [("half", F16, F16), ("float", F32, F32), ("promote", F32, F16)]
)
@pytest.mark.parametrize("how", ["decorate", "register", "register late"])
def test_user_functions(start, kind, mixed, all_half, how):
    lib, x = types.SimpleNamespace(f=dtypes), matrix()
    register = getattr(casting, f"register_{kind}_function")
    if how == "decorate":
        lib.f = getattr(casting, f"{kind}_function")(dtypes)
    elif how == "register":
        register(lib, "f")
    assert lib.f(x, x.half()) == [F32, F16]
    start("O1")
    if how == "register late":
        register(lib, "f")
    assert lib.f(x.half(), x.long(), extra=[x]) == [mixed, torch.int64, mixed]
    assert lib.f(x.half(), x.double()) == [all_half, torch.float64]
    start("O2")
    assert lib.f(x, x.half()) == [F32, F16]


def test_a_registration_overrides_the_lists_until_reset(start):
    x = matrix()
    casting.register_float_function(torch, "einsum")
    casting.register_float_function(F, "linear")
    casting.register_half_function(F, "softmax")
    casting.register_function(torch, "exp", "none")

    def results():
        start("O1")
        return dtypes(
            torch.einsum("ij,jk", x, x), F.linear(x, x), F.softmax(x, 0), torch.exp(x.half())
        )

    assert results() == [F32, F32, F16, F16]
    casting.reset()
    assert results() == [F16, F16, F32, F32]


def test_methods_can_be_registered(start):
    class Lib:
        static = staticmethod(dtypes)

        def method(self, x):
            return x.dtype

    stored = dict(vars(Lib))
    casting.register_half_function(Lib, "static")
    casting.register_half_function(Lib, "method")
    start("O1")
    assert (Lib().static(matrix()), Lib().method(matrix())) == ([F16], F16)
    casting.reset()
    assert dict(vars(Lib)) == stored


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [(torch, "absent", ValueError), (torch, "pi", TypeError), (str, "upper", TypeError)],
)
def test_bad_registrations(start, owner, name, error):
    with pytest.raises(error, match=name):
        casting.register_half_function(owner, name)
    start("O1")
