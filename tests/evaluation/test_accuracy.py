import foolbox
import numpy as np
import pytest
import torch
from helpers import CPU, summary
from torch import nn

from fade_flower import load_model
from fade_flower.data.federated import load_data
from fade_flower.data.images import Images, as_tensor
from fade_flower.evaluation.accuracy import Score, evaluate, standard_attack
from fade_flower.settings import Settings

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


def test_a_trained_model_with_logits_times_1000(learnt_run):
    model, reported = load_model(learnt_run), summary(learnt_run)
    for weights in model.fc2.parameters():
        weights.data.mul_(1000)
    score = evaluate(model, load_data(Settings()).test.sample(500), standard_attack(0.05), CPU)
    assert score.saturated > 100
    assert score.robust / 500 <= reported["robust_accuracy"] + 0.01


def test_foolbox_agrees_with_the_reported_accuracy(learnt_run):
    reported, images = summary(learnt_run), load_data(Settings()).test.sample(500)
    pixels, labels = as_tensor(images.pixels(), CPU), torch.tensor(images.labels)
    model = foolbox.PyTorchModel(load_model(learnt_run), bounds=(0, 1), device="cpu")
    torch.manual_seed(0)
    attack = foolbox.attacks.LinfPGD(abs_stepsize=reported["attack_step_size"], steps=20)
    *_, fooled = attack(model, pixels, labels, epsilons=reported["epsilon"])
    assert foolbox.accuracy(model, pixels, labels) == pytest.approx(reported["clean_accuracy"])
    assert 1 - fooled.float().mean() == pytest.approx(reported["robust_accuracy"], abs=0.01)
    assert 0.3 < reported["robust_accuracy"] < reported["clean_accuracy"] - 0.04
