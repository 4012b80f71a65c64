"""on_overflow="cure" moves what overflows to fp32, and nothing else."""

import contextlib
import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp
from amp.diagnostics.probe import Probe
from amp.stepping import cure
from tests.rig import assert_identical, backward, everything, scale, start

LEVELS = ["O1", "O2", "auto"]
CURED = [["up", "down"]]


class Net(nn.Module):
    def __init__(self, clamps=False, recomputes=False):
        super().__init__()
        self.first, self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.norm, self.head = nn.BatchNorm1d(8), nn.Linear(8, 4)
        self.clamps, self.recomputes = clamps, recomputes

    def middle(self, x):
        hidden = self.up(x).relu()
        return self.down(hidden.clamp(max=torch.finfo(hidden.dtype).max) if self.clamps else hidden)

    def forward(self, x):
        x = self.first(x) * 64
        x = checkpoint(self.middle, x, use_reentrant=False) if self.recomputes else self.middle(x)
        return self.head(self.norm(x))


class Run:
    """With no level it is plain torch in fp32."""

    def __init__(self, level, device="cpu", graph=False, **kind):
        torch.manual_seed(0)
        self.device, self.model = device, Net(**kind).to(device)
        self.model.down.weight.data /= 64
        self.model.down.requires_grad_(False)  # its steps would be as large as it is
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)
        self.level, self.step = level, self.plain
        if level:
            settings = {"half_dtype": "fp16", "max_loss_scale": 1024}
            amp.initialize(self.model, self.optimizer, opt_level=level, **settings)
            self.step = amp.train_step(self.model, self.optimizer, graph, "cure")(self.plain)

    def plain(self, x, y):
        self.optimizer.zero_grad()
        loss = F.mse_loss(self.model(x).float(), y)
        backward(loss, self.optimizer) if self.level else loss.backward()
        self.optimizer.step()
        return loss

    def batch(self, index):
        generator = torch.Generator().manual_seed(index)
        return [torch.randn(12, n, generator=generator).to(self.device) for n in (8, 4)]

    def train(self, steps, breaks_at=None):
        losses = []
        for index in steps:
            if index == breaks_at:
                with torch.no_grad():
                    self.model.up.weight.mul_(4096)
            losses.append(self.step(*self.batch(index)).item())
        return losses


def cured():
    return amp.state_dict()._metadata.get("fp32")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [{}, {"clamps": True}, {"recomputes": True}], ids=str)
@pytest.mark.parametrize("level", LEVELS)
def test_it_follows_fp32_and_says_so_in_one_line(level, kind, device, capsys):
    want = Run(None, device, **kind).train(range(6), breaks_at=3)
    run = Run(level, device, **kind)
    capsys.readouterr()
    assert run.train(range(6), breaks_at=3) == pytest.approx(want, rel=3e-3)
    assert (cured(), scale(), run.model.norm.num_batches_tracked) == (CURED, 1024, 6)
    assert capsys.readouterr().out == (
        "amp: the forward of up overflowed in fp16, so the batch was repeated with fp32 from now "
        "on in up, down.\n"
    )
    assert type(run.model.up.weight) is nn.Parameter


def test_an_inf_that_is_clamped_away_is_found_without_a_write(monkeypatch):
    monkeypatch.setattr(cure, "EVERY", 3)
    run = Run("O2", clamps=True)
    run.train(range(1))
    run.model.up.weight.data.mul_(4096)
    run.train(range(3))
    assert cured() == CURED


def test_a_negative_activation_is_near_the_limit_too():
    with contextlib.closing(Probe([model := nn.Sequential(nn.Identity())])) as probe:
        model(torch.tensor([-4096, 1], dtype=torch.float16))
    assert probe.read()[1] == 4096


def test_replays_go_on_after_a_cure(gpu):
    results = []
    for graph in (False, True):
        amp.reset()
        run = Run("O2", gpu.device, graph)
        losses = run.train(range(4))
        run.model.up.weight.data.mul_(4096)  # unseen, so it is a replay that overflows
        results.append((losses + run.train(range(5)), everything(run.model, run.optimizer)))
    assert_identical(*results)
    assert (cured(), gpu.captures, gpu.replays) == (CURED, 2, 4)


@pytest.mark.filterwarnings("ignore:The loss was already")
@pytest.mark.parametrize("where", ["input", "target", "weight", "target and forward"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_what_fp32_cannot_cure_is_skipped_and_changes_no_module(level, where):
    run = Run(level)
    run.train(range(2))
    x, y = run.batch(2)
    {"input": x, "weight": run.model.first.weight.data}.get(where, y)[0, 0] = torch.nan
    if "forward" in where:
        run.model.up.weight.data.mul_(4096)
    before, hooks = copy.deepcopy(run.model.head.state_dict()), str(run.model.up._forward_hooks)
    run.step(x, y)
    assert (amp.last_step(run.optimizer).skipped, cured(), scale()) == (True, None, 512)
    assert_identical(run.model.head.state_dict(), before)
    assert str(run.model.up._forward_hooks) == hooks
    assert run.model.norm.running_var.isfinite().all()


def test_an_inf_that_the_model_means_changes_nothing(capsys):
    class Unbounded(nn.Module):
        def forward(self, x):
            return torch.full_like(x, torch.inf)

    run = Run("O2")
    run.model.limit = Unbounded()
    run.model.head.register_forward_hook(lambda m, a, out: out.minimum(run.model.limit(out)))
    capsys.readouterr()
    losses = run.train(range(3))
    assert (cured(), capsys.readouterr().out, run.model.norm.num_batches_tracked) == (None, "", 3)
    amp.reset()
    assert losses == Run("O2").train(range(3))


@pytest.mark.parametrize("early", [False, True])
def test_the_choice_resumes(early):
    run = Run("O2")
    run.train(range(2), breaks_at=1)
    torch.save(
        [each.state_dict() for each in (run.model, run.optimizer, amp)], file := io.BytesIO()
    )
    want = run.train(range(2, 4))
    assert list(amp.state_dict()) == ["loss_scaler0"]

    amp.reset()
    weights, state, own = torch.load(io.BytesIO(file.getvalue()))
    if early:
        amp.load_state_dict(own)
    run = Run("O2")
    run.model.load_state_dict(weights), run.optimizer.load_state_dict(state)
    if not early:
        amp.load_state_dict(own)
    run.step = run.plain  # it needs no decorator
    assert run.train(range(2, 4)) == want


def test_a_sharded_checkpoint_has_the_choice(tmp_path):
    run = Run("O2")
    run.train(range(1), breaks_at=0)
    amp.save_sharded(tmp_path, run.model, run.optimizer)
    amp.reset()
    run = Run("O2")
    amp.load_sharded(tmp_path, run.model, run.optimizer)
    assert cured() == CURED


def test_states_from_before_the_cure_and_from_another_model():
    run = Run("O2")
    healthy = amp.state_dict()
    run.train(range(1), breaks_at=0)
    sick = amp.state_dict()
    with pytest.warns(UserWarning, match="has no place"):
        amp.state_dict({})
    amp.load_state_dict(dict(healthy))  # as JSON gives it back, which does not say
    assert cured() == CURED
    amp.load_state_dict(healthy)
    assert cured() is None

    amp.reset()
    start(model := nn.Linear(1, 1), torch.optim.SGD(model.parameters()), "O2")
    with pytest.raises(RuntimeError, match=r"no module 'up'.*nothing was loaded"):
        amp.load_state_dict(sick)
    assert scale() == 65536


def test_a_cured_model_can_be_copied_and_interrupted():
    run = Run("O2")
    run.train(range(1), breaks_at=0)
    x = run.batch(0)[0]
    want = copy.deepcopy(run.model.eval())(x)
    assert want.isfinite().all()

    def stop(*_):
        raise KeyboardInterrupt

    with run.model.up.register_forward_pre_hook(stop), pytest.raises(KeyboardInterrupt):
        run.model(x)
    assert_identical(run.model(x), want)
    assert type(run.model.up.weight) is nn.Parameter
