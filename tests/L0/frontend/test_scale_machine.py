"""Random training loops, against the rules of the loss scale written out."""

import copy

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import amp
from tests.rig import Dot, assert_identical, scale, start

MODELS, LOSSES, INTERVAL = 3, 2, 3
RECIPES = [
    ("O1", {}),
    ("O2", {}),
    ("O2", {"fused": False}),
    ("O2", {"materialize_master_grads": False}),
    ("O2", {"half_dtype": "bf16", "master_weights": "compact"}),
]
subsets = st.sets(st.integers(0, MODELS - 1), min_size=1)


class Training(RuleBasedStateMachine):
    @initialize(recipe=st.sampled_from(RECIPES))
    def begin(self, recipe):
        self.recipe, self.added = recipe, 1
        self.build()
        self.weights = [model.state_dict()["weight"].clone() for model in self.models]
        self.momenta = [torch.zeros(4) for _ in self.models]
        self.grads = [None] * MODELS
        self.scales, self.clean, self.skip = [8.0] * LOSSES, [0] * LOSSES, False

    def build(self):
        amp.reset()
        self.models = [Dot() for _ in range(MODELS)]
        groups = [{"params": model.parameters()} for model in self.models[: self.added]]
        self.optimizer = torch.optim.SGD(groups, lr=2**-6, momentum=0.5)
        schedule = amp.DynamicScale(8, growth_interval=INTERVAL)
        level, extra = self.recipe
        bounds = {"min_loss_scale": 0.25, "max_loss_scale": 64}
        start(
            self.models,
            self.optimizer,
            level,
            num_losses=LOSSES,
            loss_scale=schedule,
            **bounds,
            **extra,
        )

    @rule(
        reach=subsets,
        loss_id=st.integers(0, LOSSES - 1),
        shift=st.integers(0, 3),
        bad=st.booleans(),
    )
    def backward(self, reach, loss_id, shift, bad):
        reach = sorted({index % self.added for index in reach})
        x = torch.tensor([1.0, -0.5, 0.25, 2.0]).roll(shift)
        loss = sum(self.models[index](x) for index in reach)
        bad = bad and shift == 0
        with amp.scale_loss(loss, self.optimizer, loss_id) as scaled:
            scaled.backward()
            if bad:
                self.models[reach[0]].weight.grad[0] = torch.inf
        for index in reach:
            self.grads[index] = x + (0 if self.grads[index] is None else self.grads[index])

        self.skip |= bad
        self.clean[loss_id] = 0 if bad else self.clean[loss_id] + 1
        if bad:
            self.scales[loss_id] = max(self.scales[loss_id] / 2, 0.25)
        elif self.clean[loss_id] == INTERVAL:
            self.scales[loss_id], self.clean[loss_id] = min(self.scales[loss_id] * 2, 64), 0

    @rule(through_models=st.booleans(), set_to_none=st.booleans())
    def zero_grad(self, through_models, set_to_none):
        # Zeros left in place would feed the momentum, in a way that differs between levels.
        set_to_none |= any(grad is None for grad in self.grads[: self.added]) or self.skip
        for owner in self.models if through_models else [self.optimizer]:
            owner.zero_grad(set_to_none=set_to_none)
        self.grads = [None if set_to_none or g is None else g * 0 for g in self.grads]

    @rule(through_models=st.booleans())
    def step(self, through_models):
        self.optimizer.step()
        assert amp.last_step(self.optimizer).skipped == self.skip
        for weight, momentum, grad in zip(self.weights, self.momenta, self.grads, strict=True):
            if grad is not None and not self.skip:
                weight -= momentum.mul_(0.5).add_(grad) * 2**-6
        self.skip = False
        self.zero_grad(through_models, set_to_none=True)

    @precondition(lambda self: not self.skip)
    @rule()
    def look_at_gradients(self):
        found = [p.grad for p in amp.master_params(self.optimizer)]
        for grad, expected in zip(found, self.grads, strict=False):
            assert (torch.zeros(4) if grad is None else grad).tolist() == (
                torch.zeros(4) if expected is None else expected
            ).tolist()

    @precondition(lambda self: self.added < MODELS)
    @rule()
    def add_param_group(self):
        self.optimizer.add_param_group({"params": self.models[self.added].parameters()})
        self.added += 1

    @rule()
    def save_and_load(self):
        parts = [*self.models, self.optimizer, amp]
        saved = copy.deepcopy([part.state_dict() for part in parts])
        self.build()
        for part, state in zip([*self.models, self.optimizer, amp], saved, strict=True):
            part.load_state_dict(state)
        self.grads, self.skip = [None] * MODELS, False

    @invariant()
    def follows_the_rules(self):
        assert [scale(index) for index in range(LOSSES)] == self.scales
        assert_identical([model.state_dict()["weight"] for model in self.models], self.weights)


TestTraining = pytest.mark.filterwarnings("error")(Training.TestCase)
TestTraining.settings = settings(max_examples=60, stateful_step_count=30)
