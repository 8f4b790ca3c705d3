"""Each objective against its paper's formula, worked by hand, and parts of a user's own."""

import copy
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import all_in, checkpoint, metrics, tiny, train
from reference import plain_update
from torch import nn

from fade_flower import FadeError
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.data.batches import Batch
from fade_flower.core.options.choices import Choice
from fade_flower.core.training.attacks import AttackSpec
from fade_flower.core.training.fast.update import FastUpdate
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.objectives import Adversarial, Mart, Trades
from fade_flower.core.training.recipe import RoundRecipe
from fade_flower.core.training.update import Update
from fade_flower.methods.calfat import Calibrated

CLEAN, ATTACKED = [0.5, 0.3, 0.2], [0.25, 0.15, 0.6]
# The sum of p log(p / q).
DIVERGENCE = 0.5 * math.log(2) + 0.3 * math.log(2) + 0.2 * math.log(1 / 3)


class Scripted:
    """Its inputs are its logits, and its attack always ends at ATTACKED."""

    def __call__(self, inputs):
        return inputs

    predict = __call__

    def attack(self, inputs, targets, loss=nn.CrossEntropyLoss()):  # noqa: B008
        found = torch.tensor([ATTACKED]).log().expand_as(inputs)
        self.attack_loss = loss(found, targets).mean().item()
        return found


@pytest.mark.parametrize(
    ("objective", "expected", "attack_loss"),
    [
        (Adversarial(), math.log(4), math.log(4)),
        (Trades(), math.log(2) + 6 * DIVERGENCE, DIVERGENCE),
        (Trades(beta=1), math.log(2) + DIVERGENCE, DIVERGENCE),
        (Mart(), math.log(4) - math.log(1 - 0.6) + 5 * DIVERGENCE * (1 - 0.5), math.log(4)),
        (
            Calibrated(),
            math.log(4),
            -0.5 * math.log(0.25) - 0.3 * math.log(0.15) - 0.2 * math.log(0.6),
        ),
    ],
)
def test_the_loss_and_what_the_attack_raises_by_hand(objective, expected, attack_loss):
    model, logits = Scripted(), torch.tensor([CLEAN] * 2).log() + 7
    assert objective.loss(model, logits, torch.tensor([0, 0])).item() == pytest.approx(expected)
    assert model.attack_loss == pytest.approx(attack_loss)


def test_mart_stays_finite_when_the_attack_is_certain():
    model = Scripted()
    model.attack = lambda inputs, labels: torch.tensor([[0.0, 200.0]])
    loss = Mart(beta=0).loss(model, torch.zeros(1, 2), torch.tensor([0]))
    assert loss.item() == pytest.approx(400)


@pytest.mark.parametrize("head_decay", [None, 0.02], ids=["whole", "with-a-head"])
@pytest.mark.parametrize(
    "changes",
    [
        {"objective": Choice("trades")},
        {"objective": Choice("mart"), "gradient_clip": 0.05},
        {"optimiser": "adamw", "proximal_mu": 2},
        {"optimiser": "adamw", "gradient_clip": 0.05},
        {"optimiser": "relative-adamw"},
    ],
    ids=["trades", "mart-clipped", "adamw-proximal", "adamw-clipped", "relative-adamw"],
)
@pytest.mark.parametrize(
    ("kind", "plan"), [(Update, MemoryPlan()), (FastUpdate, MemoryPlan(3, sliced=True))]
)
def test_the_update_equals_torchs_own_optimisers_on_the_written_out_loss(
    kind, plan, changes, head_decay
):
    body = nn.Sequential(nn.Conv2d(2, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten())
    ours = nn.Sequential(body, nn.Linear(32, 3)).double()
    plain = copy.deepcopy(ours)
    steps = [Batch(torch.rand(6, 2, 4, 4).double(), torch.arange(6) % 3, s) for s in range(3)]
    recipe = replace(RoundRecipe(AttackSpec(0.1, 0.04, 2), 0.05, 0.9, 0.01, head_decay), **changes)
    assert kind(ours, recipe, plan).run(steps) == pytest.approx(plain_update(plain, steps, recipe))
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-6, atol=1e-8)


def test_the_classifiers_rate_lengthens_its_step_and_no_other():
    start = nn.Sequential(nn.Linear(4, 5), nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 3))).double()
    step = [Batch(torch.rand(6, 4).double(), torch.arange(6) % 3, 0)]
    recipe = RoundRecipe(AttackSpec(0.1, 0.04, 2), 0.05, 0.9, 0.01, None)
    usual, quicker = copy.deepcopy(start), copy.deepcopy(start)
    plain_update(usual, step, recipe)
    Update(quicker, replace(recipe, classifier_rate=7), MemoryPlan()).run(step)
    for name, before in start.state_dict().items():
        expected = (7 if name.startswith("1.1.") else 1) * (usual.state_dict()[name] - before)
        torch.testing.assert_close(quicker.state_dict()[name] - before, expected)


OWN = """
from dataclasses import dataclass
import torch
import torch.nn.functional as F
from fade_flower.parts import Attack, Objective

@dataclass
class Mixed(Objective):
    shift: float = 0
    def loss(self, model, inputs, labels):
        keep = torch.rand(len(labels)) < 0.5
        keep[:2] = True
        attacked = model.attack(inputs[keep], labels[keep])
        return F.cross_entropy(model(attacked), labels[keep]) + self.shift

class Jitter(Attack):
    def perturb(self, ball, gradient, steps, step_size):
        point = ball.start()
        for _ in range(steps):
            noisy = gradient(point + 0.01 * torch.randn_like(point))
            point = ball.project(point + step_size * ball.direction(noisy))
        return point

class Broken(Objective):
    def loss(self, model, inputs, labels):
        return model(inputs).sum() / labels.absent

class Idle(Objective):
    def loss(self, model, inputs, labels):
        return F.cross_entropy(model.predict(inputs), labels)

class Rows(Objective):
    def loss(self, model, inputs, labels):
        return F.cross_entropy(model(inputs), labels, reduction="none")

class Misspelt(Objective):
    def losses(self, model, inputs, labels):
        pass
"""


@pytest.mark.slow
@pytest.mark.usefixtures("two_workers")
def test_own_parts_that_draw_numbers_resume_exactly_and_may_have_a_negative_loss():
    Path("mine.py").write_text(OWN)
    given = all_in(3, objective="mine:Mixed", objective_options="shift = -99", attack="mine:Jitter")
    train("a", given | {"num-server-rounds": 1, "schedule-rounds": 2}, nodes=1)
    resumed = train("a", {"resume": True, "num-server-rounds": 2}, base={}, nodes=3)
    assert checkpoint(resumed) == checkpoint(train("b", given))
    assert checkpoint(resumed) != checkpoint(train("c", given | {"attack": "pgd"}))
    assert all(line["loss"] < 0 and not line["failed_clients"] for line in metrics(resumed))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"objective": "trade"}, "Did you mean 'trades'"),
        ({"objective": "trades", "objective-options": "betta = 1"}, "Did you mean 'beta'"),
        ({"objective": "mart", "objective-options": "beta = -1"}, "objective-options: beta"),
        ({"attack-options": "steps = 1"}, "attack-options: pgd takes none"),
        ({"objective": "mine:Jitter"}, "no subclass of .*Objective"),
        ({"objective": "mine:Misspelt"}, "lacks the method loss"),
        ({"objective": "mine:Broken"}, r"mine:Broken failed .*absent.*\(line \d+\)"),
        ({"objective": "mine:Idle"}, r"mine:Idle .*no gradient"),
        ({"objective": "mine:Rows"}, "mine:Rows .*one number"),
        ({"optimizer": "adamw", "aggregation": "fednova"}, "fednova .* SGD's steps"),
        ({"optimizer": "adamw", "strategy": "feddynat"}, "fednova .* SGD's steps"),
        ({"learning-rate-schedule": "cosine", "learning-rate-decay": 0.2}, "only the 'linear'"),
        ({"epsilon": 2}, "did you mean 2/255"),
        ({"strategy": "fedmkd", "objective": "trades"}, "has a loss of its own"),
    ],
)
def test_a_part_that_cannot_work_is_refused_before_training(changes, said):
    Path("mine.py").write_text(OWN)
    with pytest.raises(FadeError, match=said):
        RunExperiment(tiny(changes))
