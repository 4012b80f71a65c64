"""Scripts that know only Apex, run by `python -m amp run`: alone, and on two ranks."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import amp
from amp.__main__ import main

ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": str(Path(amp.__file__).parents[1]),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def python(*arguments, folder, status=0):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


ALONE = """
    import multiprocessing, subprocess, sys
    import torch
    import apex.amp._amp_state
    from apex import amp
    import neighbour

    def child():
        print("spawned", "apex" in sys.modules, flush=True)

    if __name__ == "__main__":
        print(sys.argv[1:], flush=True)
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(model.weight)
        optimizer = apex.optimizers.FusedSGD(model.parameters(), lr=0.25)
        model, optimizer = amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
        for _ in range(2):
            with amp.scale_loss(model(torch.ones(1)).sum(), optimizer) as scaled_loss:
                scaled_loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(model.weight.item(), flush=True)
        process = multiprocessing.get_context("spawn").Process(target=child)
        process.start()
        process.join()
        subprocess.run([sys.executable, "-c", "import amp_C; print(amp_C.__name__)"])
        sys.exit(7)
"""


def test_a_script_runs_as_under_python_and_so_do_its_children(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/neighbour.py").touch()
    (tmp_path / "project/train.py").write_text(textwrap.dedent(ALONE))
    arguments = ["--help", "-m", "--", "a b", "--local"]
    output = python("-m", "amp", "run", "project/train.py", *arguments, folder=tmp_path, status=7)
    assert output.splitlines() == [str(arguments), "0.75", "spawned True", "amp_C"]


@pytest.fixture
def command_line(monkeypatch, tmp_path, capsys):
    """Runs `python -m amp` in this process, and returns its status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setenv("PYTHONPATH", "")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["amp", *arguments])
        try:
            status = main()
        except SystemExit as exit:
            status = exit.code
        return status, "".join(capsys.readouterr())

    yield run
    amp.compat.apex.uninstall()


@pytest.mark.parametrize("spelling", ["--local_rank", "--local-rank"])
def test_the_old_launcher_s_rank_reaches_the_script_as_it_spells_it(command_line, spelling):
    Path("train.py").write_text(f"import sys, apex; print(*sys.argv[1:])  # {spelling}")
    assert command_line("--local-rank=1", "run", "train.py", "x") == (0, f"{spelling}=1 x\n")


def test_a_module_runs(command_line):
    Path("a_trainer.py").write_text("import sys, apex; print(__name__, *sys.argv[1:])")
    assert command_line("run", "-m", "a_trainer", "-x") == (0, "__main__ -x\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "required"),
        (("run",), "required"),
        (("run", "absent.py"), "no script absent.py"),
        (("run", "-m", "absent.train"), "no module named absent.train"),
    ],
)
def test_a_bad_command_line_is_explained(command_line, arguments, message):
    status, output = command_line(*arguments)
    assert status == 2
    assert message in output


def test_info(command_line, monkeypatch):
    status, output = command_line("info")
    assert status == 0
    for fact in (amp.__version__, torch.__version__, amp.kernels.backend("cpu"), "passed"):
        assert fact in output
    monkeypatch.setattr("amp.kernels.selfcheck._close", lambda got, expected: False)
    status, output = command_line("info")
    assert status == 1
    assert "FAILED: scale gave a wrong" in output


# Two weights, a and b, start at 1 on rank 0, and a step takes off a quarter of the gradient.
# Rank r's input is r + 1, so one backward through a weight gives it the mean gradient 1.5.
TWO_RANKS = """
    import copy, gc, json, sys, warnings
    import torch, torch.distributed as dist
    from torch import nn
    from torch.utils.checkpoint import checkpoint
    from apex import amp
    from apex.fp16_utils import FP16_Optimizer
    from apex.parallel import DistributedDataParallel as DDP, Reducer, create_syncbn_process_group
    from apex.parallel.distributed import flat_dist_call

    warnings.simplefilter("error")
    dist.init_process_group("gloo")
    torch.optim.SGD([torch.ones(1)])  # imports most of torch
    gc.freeze()  # or each of the many calls of initialize would search all that for a DDP
    rank = dist.get_rank()
    x = torch.tensor([rank + 1.0])

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            # In fp16, both ranks have the same a.
            self.a = nn.Parameter(torch.tensor([1 + rank * 2.0**-14]))
            self.b = nn.Parameter(torch.tensor([1.0 + rank]))
            self.register_buffer("own", torch.zeros(1))

        def forward(self, x, names="ab"):
            return sum(getattr(self, name) * x for name in names).sum()

    class Checkpointed(Net):
        def forward(self, x):
            x = x.detach().requires_grad_()
            return sum(checkpoint(Net.forward, self, x, n, use_reentrant=True) for n in "aba")

    def start(level, kind=Net):
        amp.reset()
        net = kind()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.25)
        return amp.initialize(net, optimizer, opt_level=level, max_loss_scale=128, verbosity=0)

    def backward(loss, optimizer, **options):
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward(**options)

    def plain(model, optimizer):
        backward(model(x), optimizer)

    def unused(model, optimizer):
        backward(model(x, "a"), optimizer)

    def unused_on_one_rank(model, optimizer):
        backward(model(x, "ab"[rank]), optimizer)

    def two_backwards(model, optimizer):
        loss = model(x)
        backward(loss, optimizer, retain_graph=True)
        backward(loss, optimizer)

    def past_the_wrapper(model, optimizer):
        backward(model.module(x), optimizer)

    def held_back(model, optimizer):
        model.disable_allreduce()
        backward(model(x), optimizer)
        assert model.module.a.grad.item() in (rank + 1, 128 * (rank + 1))
        model.enable_allreduce()
        backward(model(x, "a"), optimizer)

    def held_back_after_forward(model, optimizer):
        for switch in (model.disable_allreduce, model.enable_allreduce):
            loss = model(x)
            switch()
            backward(loss, optimizer)

    def accumulated(model, optimizer):
        with model.no_sync():
            backward(model(x), optimizer)
        backward(model(x), optimizer)

    def overflow_on_one_rank(model, optimizer):
        backward(model(x) * (1e6 if rank else 1e-3), optimizer)
        optimizer.step()
        optimizer.zero_grad()
        backward(model(x), optimizer)

    def two_heads(model, optimizer):
        backward(model(x, "a") + model(x, "b"), optimizer)

    def weights(net):
        return [net.state_dict()[name].item() for name in "ab"]

    def run(loop, level, kind=Net, **options):
        net, optimizer = start(level, kind)
        model = DDP(net, **options)
        net.own.fill_(rank)
        is_odd = loop in (unused, unused_on_one_rank, held_back, two_heads)
        if not is_odd:
            plain(model, optimizer)  # torch's buckets take over after a plain first iteration
        for _ in range(2):
            optimizer.zero_grad()
            loop(model, optimizer)
            optimizer.step()
        assert net.own.item() == rank
        must_wait = options.get("delay_allreduce") or is_odd or kind is Checkpointed
        assert model.delay_allreduce == bool(must_wait)
        return weights(net)

    results = {}
    loops = [plain, unused, unused_on_one_rank, two_backwards, past_the_wrapper, held_back,
             held_back_after_forward, accumulated, two_heads]
    for level in ("O0", "O1", "O2"):
        for delay in (False, True):
            for loop in loops + [overflow_on_one_rank] * (level == "O2"):
                name = f"{loop.__name__} {level} {delay}"
                results[name] = run(loop, level, delay_allreduce=delay)
    results["reentrant"] = run(plain, "O2", Checkpointed)
    for delay in (False, True):
        common = {"delay_allreduce": delay, "message_size": 1}
        results[f"sum {delay}"] = run(plain, "O2", gradient_average=False, **common)
        large = lambda model, optimizer: backward(model(x) * 192, optimizer)  # sums to inf in fp16
        results[f"predivide {delay}"] = run(large, "O2", gradient_predivide_factor=2, **common)
        results[f"fp32 {delay}"] = run(large, "O2", allreduce_always_fp32=True, **common)

    for order in ("first", "last"):
        amp.reset()
        net = Net().half()
        model = DDP(net) if order == "first" else None
        optimizer = FP16_Optimizer(torch.optim.SGD(net.parameters(), lr=0.25), 128)
        model = model or DDP(net)
        for switch in (model.disable_allreduce, model.enable_allreduce):
            switch()
            optimizer.backward(model(x.half()))
        optimizer.step()
        results[f"fp16_optimizer {order}"] = weights(net)

    net, optimizer = start("O2")
    reducer = Reducer(net)
    with amp.scale_loss(net(x), optimizer) as scaled:
        scaled.backward()
        reducer.reduce()
    optimizer.step()
    results["reducer"] = weights(net)

    net, optimizer = start("O2")
    flat_dist_call([param.data for param in net.parameters()], dist.broadcast, (0,))
    results["broadcast"] = weights(net)

    twin = copy.deepcopy(DDP(Net(), gradient_average=False))
    twin(x).backward()
    results["copy"] = [param.grad.item() for param in twin.parameters()]
    results["groups"] = [create_syncbn_process_group(size).size() for size in (1, 2)]

    def refusal(call):
        try:
            call()
        except (RuntimeError, ValueError, UserWarning) as error:
            return str(error)

    changing = DDP(Net())
    changing(x).backward()
    results["refusals"] = [
        refusal(lambda: changing(x, "a").backward()),
        refusal(lambda: amp.initialize(DDP(Net()))),
        refusal(lambda: DDP(Net(), shared_param=True)),
        refusal(lambda: DDP(Net(), num_allreduce_streams=2)),
    ]
    with open(f"{sys.argv[1]}{rank}.json", "w") as file:
        json.dump(results, file)
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "train.py").write_text(textwrap.dedent(TWO_RANKS))
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    python(*torchrun, "-m", "amp", "run", "train.py", "rank", folder=folder)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


def after(steps, *gradients):
    return [1 - steps * gradient / 4 for gradient in gradients]


EXPECTED = {
    "plain": after(2, 1.5, 1.5),
    "unused": after(2, 1.5, 0),
    "unused_on_one_rank": after(2, 0.5, 1),
    "two_backwards": after(2, 3, 3),
    "past_the_wrapper": after(2, 1.5, 1.5),
    "held_back": after(2, 3, 1.5),
    "held_back_after_forward": after(2, 3, 3),
    "overflow_on_one_rank": after(2, 1.5, 1.5),
    "accumulated": after(2, 3, 3),
    "two_heads": after(2, 1.5, 1.5),
    "reentrant": after(2, 3, 1.5),
    "sum": after(2, 3, 3),
    "predivide": after(2, 288, 288),
    "fp32": after(2, 288, 288),
    "fp16_optimizer": after(1, 3, 3),
    "reducer": after(1, 1.5, 1.5),
    "broadcast": [1, 1],
    "copy": [3, 3],
    "groups": [1, 2],
}


def test_two_ranks_under_torchrun(results):
    """One test, so that parallel test workers start the ranks once."""
    for result in results:
        changed, wrapped, shared, streams = result.pop("refusals")
        assert "delay_allreduce=True" in changed
        assert "bare model" in wrapped
        assert "delay_allreduce=True" in shared
        assert "No effect: num_allreduce_streams" in streams
        assert {name.split()[0] for name in result} == set(EXPECTED)
        assert result == {name: EXPECTED[name.split()[0]] for name in result}
