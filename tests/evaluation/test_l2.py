"""`threat = "l2"`: its random start, its strength beside Foolbox's, and its name in each result."""

import json
import math

import pytest
import torch
from helpers import CPU, summary, tiny, train
from scipy import stats
from torch import nn

import fade_flower
from fade_flower.app.data.loading import load_data
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.data.images import as_tensor
from fade_flower.core.training.attacks import UNBOUNDED, AttackSpec, L2Ball, noise_like, pgd


@pytest.mark.parametrize("size", [2, 3, 300])
def test_the_start_is_uniform_in_the_ball(size):
    centre = torch.ones(4000, size, dtype=torch.float64)
    offsets = L2Ball(centre, 3.0, UNBOUNDED, noise_like(centre, 0)).start() - centre
    # The share of a ball's volume within r is (r / radius) ** size.
    assert stats.kstest((offsets.norm(dim=1) / 3) ** size, "uniform").pvalue > 0.01
    # A coordinate of a uniform direction, moved to [0, 1], has this beta distribution.
    first = (offsets[:, 0] / offsets.norm(dim=1) + 1) / 2
    assert stats.kstest(first, stats.beta((size - 1) / 2, (size - 1) / 2).cdf).pvalue > 0.01


def test_a_tiny_gradient_still_gives_a_whole_step():
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = 1e-25 * torch.tensor([[0.0, 0.0], [3.0, 4.0]])
    attack = AttackSpec(5, 50, 5, UNBOUNDED, "l2")
    found = pgd(model, torch.zeros(1, 2), torch.tensor([0]), attack, seed=0)
    assert found[0].tolist() == pytest.approx([3, 4], abs=1e-3)


def test_features_get_the_same_share_of_each_value_as_in_linf():
    experiment = RunExperiment(tiny({"threat": "l2", "epsilon": 2, "budgets": "cuts=conv2"}))
    first, second = (
        experiment.recipe(experiment.settings, 2, m) for m in experiment.plans[0].modules
    )
    assert (first.attack.norm, first.attack.radius) == ("l2", 2)
    assert second.attack.radius == pytest.approx(0.4 * 2 * math.sqrt(16 * 14 * 14 / 784))


@pytest.mark.slow
def test_foolbox_finds_the_same_robust_accuracy(learnt_run, fade):
    foolbox = pytest.importorskip("foolbox")
    words = ["--threat", "l2", "--epsilon", 1.2, "--samples", 200, "--no-checks", "--json"]
    ours = json.loads(fade("evaluate", learnt_run, *words)[1])
    images = load_data(RunFolder(learnt_run).read_settings()).test.sample(200)
    torch.manual_seed(0)
    model = foolbox.PyTorchModel(fade_flower.load_model(learnt_run), (0, 1), device="cpu")
    attack = foolbox.attacks.L2PGD(abs_stepsize=0.3, steps=20)
    *_, fooled = attack(
        model, as_tensor(images.pixels(), CPU), torch.tensor(images.labels), epsilons=1.2
    )
    assert ours["threat"] == "l2"
    assert 0.1 < ours["robust_accuracy"] < ours["clean_accuracy"] - 0.1
    assert ours["pgd_accuracy"] == pytest.approx(1 - fooled.float().mean().item(), abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("threat", "name"), [("linf", "L-inf"), ("l2", "L2")])
def test_every_result_names_its_norm(threat, name, fade, log):
    run = train("a", {"threat": threat, "epsilon": 0.5, "report": True})
    assert summary(run)["threat"] == threat
    pages = [(run / file).read_text() for file in ("report.html", "model-card.md")]
    for text in (log.text, *pages, fade("evaluate", run, "--no-checks")[1]):
        assert f"at radius 0.5 in {name}" in text
