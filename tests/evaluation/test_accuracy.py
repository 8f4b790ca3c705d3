import foolbox
import numpy as np
import pytest
import scipy.stats
import torch
from helpers import CPU, summary
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fade_flower import load_model
from fade_flower.app.data.loading import load_data
from fade_flower.core.data.images import Images, as_tensor
from fade_flower.core.evaluation.accuracy import (
    ModelUnderTest,
    Pgd,
    Score,
    evaluate,
    judge,
    standard_attack,
    wilson_interval,
)
from fade_flower.core.evaluation.attackers import AutoAttack, RandomSearch
from fade_flower.core.evaluation.eval_set import EvalSet, one_model
from fade_flower.core.evaluation.masking import check_masking
from fade_flower.core.training.attacks import AttackSpec
from fade_flower.federation.settings import Settings

# One pixel each. With the boundary at 0.5 and a radius of 0.1, the first two are robust, the
# next two are right only when clean, and the last is wrong.
IMAGES = Images.of(np.uint8([0, 255, 115, 140, 200]).reshape(5, 1, 1), np.array([0, 1, 0, 1, 0]))


def threshold(scale):
    linear = nn.Linear(1, 2)
    linear.weight.data = scale * torch.tensor([[-1.0], [1.0]])
    linear.bias.data = scale * torch.tensor([0.5, -0.5])
    return nn.Sequential(nn.Flatten(), linear)


class Round(nn.Module):
    def forward(self, pixels):
        return (pixels * 255).round() / 255


def test_counts_by_hand():
    score = evaluate(threshold(1), IMAGES, standard_attack(0.1), CPU, batch_size=2)
    assert score == Score(samples=5, clean=4, robust=2)
    assert score.warnings() == []


def test_scaled_logits_buy_no_robustness():
    score = evaluate(threshold(100_000), IMAGES, standard_attack(0.1), CPU)
    assert (score.robust, score.masked) == (2, 0)
    assert "Gradients vanished" in score.warnings()[0]


def test_a_model_without_gradients_is_not_called_robust():
    score = evaluate(nn.Sequential(Round(), threshold(1)), IMAGES, standard_attack(0.1), CPU)
    assert score.robust == 0
    assert "cannot be trusted" in score.warnings()[1]


def score_of(model, attacker, images=IMAGES):
    return Score.of(judge(ModelUnderTest(model), images, attacker, CPU, 100))


def test_an_image_must_survive_every_restart():
    # With steps of 0, a start is uniform in the ball. A quarter of it lies over the boundary.
    images, chance = (
        Images.of(np.full((400, 1, 1), 102, np.uint8), np.zeros(400, int)),
        AttackSpec(0.2, 0, 1),
    )
    shares = [score_of(threshold(1), Pgd(chance, n), images).robust / 400 for n in (1, 4)]
    assert shares == pytest.approx([0.75, 0.75**4], abs=0.06)


def test_an_oracle_gives_clean_images_to_the_other_model():
    tested = ModelUnderTest(threshold(-1), for_clean=threshold(1))
    score = Score.of(judge(tested, IMAGES, Pgd(standard_attack(0.1)), CPU, 100))
    assert (score.clean, score.robust) == (4, 0)


@given(st.integers(1, 5000), st.floats(0, 1))
def test_the_interval_is_scipys(samples, share):
    right = round(share * samples)
    expected = scipy.stats.binomtest(right, samples).proportion_ci(method="wilson")
    assert wilson_interval(right, samples) == pytest.approx(list(expected), abs=1e-9)


def test_random_search_needs_no_gradients():
    assert score_of(nn.Sequential(Round(), threshold(1)), RandomSearch(0.1)).robust == 2


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 3, 12])
def test_autoattack_breaks_what_a_linear_model_cannot_defend(classes):
    model = nn.Sequential(nn.Flatten(), linear := nn.Linear(16, classes, bias=False))
    linear.weight.data -= linear.weight.data.mean(dim=1, keepdim=True)
    pixels = torch.randint(64, 192, (12, 4, 4), dtype=torch.uint8)
    logits = model(pixels / 255).detach()
    labels = logits.argmax(dim=1)
    # The radius at which a class overtakes the label: its gap, over the L1 distance of weights.
    distances = torch.cdist(linear.weight[labels], linear.weight, p=1).detach()
    least = ((logits.amax(dim=1, keepdim=True) - logits) / distances).nan_to_num(9).amin(dim=1)
    radius = float(least.max()) * 1.05
    images = Images.of(pixels.numpy(), labels.numpy())
    assert score_of(model, AutoAttack(radius, classes), images) == Score(12, clean=12, robust=0)
    if classes == 3:  # A survivor costs all four attacks, so once is enough.
        between = float(least.sort().values[-2:].mean())
        assert score_of(model, AutoAttack(between, classes), images).robust == 1


class Misleading(nn.Module):
    """The same function, with gradients that point the wrong way."""

    def forward(self, pixels):
        return 2 * pixels.detach() - pixels


@pytest.mark.parametrize(
    ("front", "failed"),
    [
        (nn.Identity(), []),
        (Round(), ["huge radius", "black box"]),
        (Misleading(), ["huge radius", "black box"]),
    ],
)
def test_masked_gradients_fail_the_checks(front, failed):
    eval_set = EvalSet(
        one_model(ModelUnderTest(nn.Sequential(front, threshold(1)))),
        IMAGES[np.arange(100) % 5],
        CPU,
    )
    assert [check.name for check in checked(eval_set) if not check.passed] == failed


@pytest.mark.parametrize(("longer", "passed"), [(47, True), (60, False), (40, False)])
def test_more_steps_may_neither_help_the_model_nor_find_much_more(longer, passed):
    def scripted(attack):
        return Score(100, 100, longer if (attack.name, attack.steps) == ("pgd", 100) else 50)

    checks = check_masking(scripted, (1, 2, 2), 0.1)
    assert {check.name: check.passed for check in checks}["more steps"] == passed


@pytest.mark.slow
def test_a_trained_model_with_logits_times_1000(learnt_run):
    model, reported = load_model(learnt_run), summary(learnt_run)
    for weights in model.fc2.parameters():
        weights.data.mul_(1000)
    score = evaluate(model, load_data(Settings()).test.sample(500), standard_attack(0.05), CPU)
    assert score.saturated > 100
    assert score.robust / 500 <= reported["pgd_accuracy"] + 0.01


@pytest.mark.slow
def test_foolbox_agrees_with_the_reported_accuracy(learnt_run):
    reported, images = summary(learnt_run), load_data(Settings()).test.sample(500)
    pixels, labels = as_tensor(images.pixels(), CPU), torch.tensor(images.labels)
    model = foolbox.PyTorchModel(load_model(learnt_run), bounds=(0, 1), device="cpu")
    torch.manual_seed(0)
    attack = foolbox.attacks.LinfPGD(abs_stepsize=reported["attack_step_size"], steps=20)
    *_, fooled = attack(model, pixels, labels, epsilons=reported["epsilon"])
    assert foolbox.accuracy(model, pixels, labels) == pytest.approx(reported["clean_accuracy"])
    assert 1 - fooled.float().mean() == pytest.approx(reported["pgd_accuracy"], abs=0.01)
    assert 0.3 < reported["robust_accuracy"] < reported["clean_accuracy"] - 0.04


def checked(eval_set):
    def score_under(attack):
        [(_, verdicts)] = eval_set.blocks(attack.attacker(2, Settings.read({})))
        return Score.of(verdicts)

    return check_masking(score_under, eval_set.images.store.shape[1:], 0.1)
