"""Wherever a script keeps a number that its step reads, a replay does not have the old one."""

import textwrap

import pytest

from amp.stepping import replay
from tests.L0.stepping.twins import assert_twins

SCRIPT = """
import collections, types
import amp, numpy, torch
{setup}

@decorate
def train(x, y):
    return types.SimpleNamespace(loss=run.step(x, y * ({read}))).loss

losses = []
for step in range({steps}):
    if step == 3:
        {change}
    losses.append(loss := train(*run.batch(step)))
"""
LIBRARY = """
class WarmUp:
    def __init__(self):
        self.calls, self.rate = 0, 1.0

    def factor(self):
        return self.rate

    def advance(self):
        self.calls += 1
        return self.calls
"""


def script(read, setup="", change="pass", steps=6):
    text = SCRIPT.format(setup=textwrap.dedent(setup), read=read, change=change, steps=steps)

    def program(run, decorate):
        library = {"__name__": "library"}
        exec(compile(LIBRARY, textwrap.__file__, "exec"), library)
        names = {
            "__name__": "script",
            "run": run,
            "decorate": decorate,
            "warm": library["WarmUp"](),
        }
        exec(text, names)
        return names["losses"]

    return program


def test_globals_that_are_called_like_attributes_do_not_count(gpu):
    assert_twins(script("1"), gpu.device)  # it has a `step` and a `loss`
    assert (gpu.captures, gpu.replays) == (1, 4)


LAYER = """
    settings = types.SimpleNamespace(loss=types.SimpleNamespace(weight=1))
    class Layer(torch.nn.Module):
        factors = {"a": 1}
        def forward(self):
            return self.helper() * self.factors["a"]
        @staticmethod
        def helper():
            return settings.loss.weight
    layer = Layer()
"""
OTHER = """
    other = torch.optim.SGD([w := torch.ones([], device=run.device)], 0.1)
    w.grad = w / 2
"""
BOUND_SCHEDULER = "advance = torch.optim.lr_scheduler.StepLR(run.optimizer, 3).step"
PLACES = {
    "getattr": ("getattr(c, 'w', 1)", "c = types.SimpleNamespace(w=1)", "c.w = 2"),
    "a new attribute": ("getattr(c, 'w', 1)", "c = types.SimpleNamespace()", "c.w = 2"),
    "an average": ("average.decay", "average = amp.EMA(run.model)", "average.decay = 0.5"),
    "another optimizer": ("other.step() or w", OTHER, "other.param_groups[0]['lr'] = 0.5"),
    "a list that grows": ("ws[-1]", "ws = [1]", "ws.append(2)"),
    "a long list": ("ws[0]", "ws = [1] * 1000", "ws[0] = 2"),
    "a deque": ("ws[0]", "ws = collections.deque([1], 1)", "ws.append(2)"),
    "a set": ("1 + len(ws)", "ws = set()", "ws.add(2)"),
    "a module's set": ("1 + len(layer.off)", LAYER + "    layer.off = set()", "layer.off.add(2)"),
    "an array": ("float(ws[0])", "ws = numpy.ones(3)", "ws[0] = 2"),
    "slots": ("c.w", "class C: __slots__ = 'w',\nc = C(); c.w = 1", "c.w = 2"),
    "a library's mapping": ("c['w']", "c = collections.UserDict(w=1)", "c['w'] = 2"),
    "a library's object": ("warm.factor()", "", "warm.rate = 2"),
    "a module's class": ("layer()", LAYER, "Layer.factors['a'] = 2"),
    "a module's helper": ("layer()", LAYER, "settings.loss.weight = 2"),
    "a key": ("1 + ('b' in ws)", "ws = {'a': 1}", "ws['b'] = ws.pop('a')"),
    "an order": ("next(iter(ws))", "ws = {1: None, 2: None}", "ws[1] = ws.pop(1)"),
    "a patched method": ("layer()", LAYER, "Layer.helper = classmethod(lambda cls: 2)"),
    "another class": ("layer()", LAYER + "    class Two(Layer): factors = {'a': 2}",
        "layer.__class__ = Two"),
    "far down": ("f9()", "f0 = lambda: w\nw = 1\n"
        + "\n".join(f"f{i + 1} = lambda: f{i}()" for i in range(9)), "w = 2"),
}  # fmt: skip


@pytest.mark.parametrize("place", PLACES)
def test_a_change_takes_a_new_capture(gpu, place):
    assert_twins(script(*PLACES[place]), gpu.device)
    assert (gpu.captures, gpu.replays) == (2, 2)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize(
    ("read", "setup", "reason"),
    [
        ("warm.advance()", "", "`warm.calls` in Python"),
        ("draw()", "import random; draw = random.Random(0).random", "Python or NumPy"),
        ("ws[0]", "ws = [1] * 5000", "`ws` is too large"),
        ("advance() or 1", BOUND_SCHEDULER, "`advance` is a scheduler's method"),
    ],
)
def test_what_cannot_be_followed_runs_eagerly(gpu, read, setup, reason):
    with pytest.warns(UserWarning, match=reason):
        assert_twins(script(read, setup, steps=replay.PATIENCE + 2), gpu.device, {"graph": "auto"})
    assert gpu.replays == 0
