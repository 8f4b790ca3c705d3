import copy
import math
from dataclasses import replace
from threading import Event

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, checkpoint, tiny, train, write_tree

from fade_flower import FadeError
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.models.architecture import Span, assemble
from fade_flower.core.training.additions import LabelShares
from fade_flower.core.training.local import Trainer
from fade_flower.core.training.memory_plan import MemoryPlan

ROOMY = {"budgets": "2-modules", "batch-size": 24}
PARTS = {"attack-on": "pixels", "logit-adjustment": 1, "server-momentum": 0.6}


def test_label_shares_by_hand():
    # One more of each class: 4, 2 and 1 of 7.
    shares = LabelShares(np.array([0, 0, 1, 0]), classes=3, tau=2)
    expected = [1 + 2 * math.log(count / 7) for count in (4, 2, 1)]
    assert shares(torch.ones(1, 3))[0].tolist() == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("module", [Span(2, 4), Span(4, 7)], ids=["with-a-head", "last"])
@pytest.mark.parametrize(
    ("fast", "memory_plan"),
    [(False, MemoryPlan()), (True, MemoryPlan()), (True, MemoryPlan(3, sliced=True))],
)
def test_a_step_equals_one_written_out(module, fast, memory_plan):
    given = {"dataset": "folder", "data-dir": write_tree("images", count=50), "fast-path": fast}
    given |= {"strategy": "fade-plus", "budgets": "full", "local-steps": 1, "weight-decay": 0}
    given |= {"head-decay": 0, "epsilon-ramp": 0, "learning-rate-decay": 0, "train-epsilon": 0.2}
    experiment = RunExperiment(tiny(given | {"attack-step-size": 0.1, "recipe": "textbook"}))
    job = experiment.job(1, 0, experiment.plans[0], module, memory_plan)
    trainer = Trainer(experiment.settings, experiment.architecture, CPU)
    start, shard = experiment.start_tensors(), experiment.data.shard(0)
    before = copy.deepcopy(start)
    trained = trainer.train(job, shard, dict(start), Event()).tensors
    torch.testing.assert_close(start, before, rtol=0, atol=0)

    prefix = assemble(job.prefix_parts(experiment.architecture), before).eval()
    layers = assemble(job.trained_parts(experiment.architecture), before).eval()
    counts = torch.tensor([1.0 + sum(shard.labels == label) for label in range(3)])
    pixels, labels, seed, _ = next(trainer.batches(shard, "batches", 1, 0))

    def loss(images):
        return F.cross_entropy(layers(prefix(images)) + (counts / counts.sum()).log(), labels)

    low, high = (pixels - 0.2).clamp(0, 1), (pixels + 0.2).clamp(0, 1)
    noise = torch.rand(pixels.shape, generator=torch.Generator().manual_seed(seed))
    attacked = (pixels + 0.4 * (noise - 0.5)).clamp(low, high)
    for _ in range(2):
        [gradient] = torch.autograd.grad(loss(attacked.requires_grad_()), attacked)
        attacked = (attacked.detach() + 0.1 * gradient.sign()).clamp(low, high)
    layers.train()
    loss(attacked).backward()
    torch.optim.SGD(layers.parameters(), lr=0.07).step()
    torch.testing.assert_close(trained, dict(layers.state_dict()), rtol=1e-7, atol=1e-9)


@pytest.mark.slow
def test_fade_plus_is_fade_with_three_parts_and_each_acts_alone():
    plus = checkpoint(train("plus", ROOMY | {"strategy": "fade-plus"}))
    assert plus == checkpoint(train("parts", ROOMY | PARTS, nodes=1))
    alone = {checkpoint(train(key, ROOMY | {key: value})) for key, value in PARTS.items()}
    assert len(alone | {plus, checkpoint(train("fade", ROOMY))}) == 5


@pytest.mark.slow
def test_a_simulation_skips_tactics_unless_told_not_to(monkeypatch):
    seen, original = set(), Trainer.train

    def spy(self, job, *rest):
        seen.add((self.options.skip_tactics, replace(job.memory_plan, features_first=False)))
        return original(self, job, *rest)

    monkeypatch.setattr(Trainer, "train", spy)
    for skip in (True, False):
        train(str(skip), {"budgets": "2.6MiB", "batch-size": 24, "skip-tactics": skip})
    assert {memory_plan for skip, memory_plan in seen if skip} == {MemoryPlan()}
    assert {memory_plan for skip, memory_plan in seen if not skip} - {MemoryPlan()}


def test_what_cannot_go_with_an_attack_on_pixels():
    with pytest.raises(FadeError, match="feature-epsilon: with attack-on = 'pixels'"):
        tiny({"strategy": "fade-plus", "feature-epsilon": 0.1})
    with pytest.raises(FadeError, match="attack-on: fedprophet does not work with 'pixels'"):
        train("a", ROOMY | {"strategy": "fedprophet", "attack-on": "pixels"})
