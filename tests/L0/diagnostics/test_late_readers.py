"""Everything that reads a GPU's values without waiting, on a CPU whose copies take their time."""

import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

import amp
from amp.kernels import host
from amp.scaling import readback
from tests import rig

from .rig import backward, batch, hook_count, inflate, nan_in_data, net, said, start, train

LOW = amp.DynamicScale(init_scale=128)


class Copy:
    """Holds rubbish until it arrives. It is its own event."""

    def __init__(self, tensors, link):
        self.values, self.link = [tensor.clone() for tensor in tensors], link
        self.tensors = [torch.ones_like(tensor) for tensor in tensors]

    def arrive(self):
        for tensor, value in zip(self.tensors, self.values, strict=True):
            tensor.copy_(value)

    def query(self):
        return self not in self.link.in_flight

    def synchronize(self):
        self.link.waits += 1
        self.link.catch_up()


class Link:
    def __init__(self):
        self.in_flight, self.waits = [], 0

    def start_copies(self, tensors):
        self.in_flight.append(copy := Copy(tensors, self))
        return copy.tensors, [copy]

    def catch_up(self):
        """As `loss.item()` does on a GPU."""
        while self.in_flight:
            self.in_flight.pop().arrive()


@pytest.fixture
def link(monkeypatch):
    link = Link()
    monkeypatch.setattr(host, "is_host", lambda device: False)
    monkeypatch.setattr(readback, "_start_copies", link.start_copies)
    return link


def step_with_an_edit(model, optimizer):
    rig.backward(rig.output(model), optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()


def step_with_a_lost_write(model, optimizer):
    rig.start(frozen := nn.Linear(1, 1).requires_grad_(False), None, "O3")
    model.frozen = frozen
    frozen.state_dict()["weight"].fill_(5)


def step_with_a_bad_loss(model, optimizer):
    rig.train_step(model, optimizer, torch.nan)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("act", "message"),
    [
        (step_with_an_edit, "master_params"),
        (step_with_a_lost_write, "amp.EMA"),
        (step_with_a_bad_loss, "before scaling.*gradients: weight"),
    ],
)
def test_a_warning_comes_with_the_first_step_after_its_values(link, act, message):
    model, optimizer = rig.rig("O2")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Earlier models|This optimizer was init")
        act(model, optimizer)
        rig.train_step(model, optimizer)
    link.catch_up()
    with pytest.warns(UserWarning, match=message) as caught:
        rig.train_step(model, optimizer)
    assert (len(caught), link.waits) == (1, 0)


@pytest.mark.parametrize("end", ["exit", "dropped"])
def test_the_last_step_of_a_run_is_reported_too(link, end):
    run = list(rig.rig("O2", loss_scale=128.0))
    rig.train_step(*run, torch.inf)
    if end == "dropped":
        link.catch_up()
    finish = (lambda: readback.deliver_all(wait=True)) if end == "exit" else run.clear
    with pytest.warns(UserWarning, match="reached the weights"):
        finish()


@pytest.mark.filterwarnings("error")
def test_reset_drops_what_is_on_its_way(link):
    model, optimizer = rig.rig("O2")
    rig.train_step(model, optimizer, torch.nan)
    amp.reset()
    readback.deliver_all(wait=True)
    assert link.waits == 0


def test_what_is_on_its_way_keeps_no_weight_alive(link):
    model, optimizer = rig.rig("O2")
    rig.train_step(model, optimizer)
    weight = weakref.ref(model.weight)
    del model, optimizer
    gc.collect()
    assert weight() is None


def test_no_event_is_asked_while_a_graph_is_captured(link, monkeypatch):
    seen, reader = [], readback.Readback()
    reader.post([torch.zeros(1)], seen.append)
    link.catch_up()
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_initialized", lambda: True)
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        readback.deliver_all()
    assert seen == []
    readback.deliver_all()
    assert seen == [0]


# ---- the monitor ----


@pytest.mark.filterwarnings("ignore:.*finite")
@pytest.mark.parametrize("like_a_gpu", [False, True])
def test_the_step_after_a_skip_is_watched(device, like_a_gpu, request):
    catch_up = request.getfixturevalue("link").catch_up if like_a_gpu else lambda: None
    model, optimizer = start(net(), device, loss_scale=LOW)
    monitor = amp.monitor(model, optimizer)
    for spoil in (None, None, nan_in_data, nan_in_data):
        train(model, optimizer, 1, spoil)
        catch_up()
    assert "Step 4: the input data" in said(monitor)


@pytest.mark.filterwarnings("ignore:.*finite")
def test_a_host_that_runs_ahead_still_finds_a_lasting_fault(link):
    model, optimizer = start(net(), loss_scale=LOW)
    monitor = amp.monitor(model, optimizer)
    train(model, optimizer, 2)
    inflate(model.b)
    for _ in range(2):
        train(model, optimizer, 3)
        link.catch_up()
    assert link.waits == 0
    assert "from 6 to 8: the forward of b.up" in said(monitor)


def test_an_unwatched_step_has_one_hook_and_loses_it_at_once(link):
    model, optimizer = start(net(), loss_scale=LOW)
    bare = hook_count(model)
    with amp.monitor(model, optimizer):
        train(model, optimizer)
        assert hook_count(model) == bare + 2  # before and after the model's own forward
        link.catch_up()
        model(batch()[0])
        assert hook_count(model) == bare
        train(model, optimizer)
    assert hook_count(model) == bare


@pytest.mark.parametrize("monitored", [False, True])
@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
def test_nothing_keeps_the_loss_past_its_block(level, delay, monitored):
    """A CUDA graph's next replay takes the memory of a loss that a compiled model returned."""
    model, optimizer = start(net(), opt_level=level)
    with amp.monitor(model, optimizer) as monitor:
        if not monitored:
            monitor.close()
        for _ in range(2):
            loss = model(batch()[0]).float().mean()
            memory = weakref.ref(loss.untyped_storage())
            backward(loss, optimizer, delay_unscale=delay)
            del loss
            assert memory() is None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
def test_gradients_add_up_over_replays_of_cuda_graphs():
    model = rig.Dot(device="cuda")
    want = model.weight.detach() - 6 * 2 * 0.25
    rig.start(model, optimizer := torch.optim.SGD(model.parameters(), 0.25), "O2", loss_scale=LOW)
    compiled = torch.compile(model, backend="cudagraphs")
    with amp.monitor(compiled, optimizer, every=2):
        for _ in range(6):
            optimizer.zero_grad()
            for _ in range(2):
                torch.compiler.cudagraph_mark_step_begin()
                backward(compiled(torch.ones(4, device="cuda")), optimizer)
            optimizer.step()
    assert torch.equal(model.weight.float(), want)
