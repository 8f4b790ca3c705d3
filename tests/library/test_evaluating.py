import pytest
import torch
from helpers import summary, train
from own_models import Net, example, images, state_of
from torch import nn
from torch.utils.data import TensorDataset

import fade_flower as fade
from fade_flower import FadeError


def test_a_linear_models_accuracies_are_those_of_the_closed_form():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    pixels, radius = 0.2 + 0.6 * torch.rand(130, 1, 4, 4), 0.02
    model[1].bias.data = -0.5 * model[1].weight.data.sum(dim=1)
    labels = model(pixels).argmax(dim=1)
    labels[:13] ^= 1
    margins = (model(pixels) @ torch.tensor([-1.0, 1])) * (2 * labels - 1)
    reach = radius * (model[1].weight[1] - model[1].weight[0]).abs().sum()
    score = fade.evaluate(model, TensorDataset(pixels, labels), epsilon=radius)
    assert (score.clean_accuracy, score.samples, score.attack) == (0.9, 130, "cascade")
    assert 0.2 < score.robust_accuracy == (margins > reach).sum().item() / 130 < 0.8
    assert score.report["trusted"]


def test_the_model_keeps_its_tensors_modes_and_layout():
    model = Net()
    model.last.eval()
    before, options = state_of(model), {"epsilon": 0.01, "steps": 2, "checks": False}
    score = fade.evaluate(model, images(20), **options)
    assert fade.evaluate(fade.cut(model, example()), images(20), **options) == score
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, check_stride=True)
    assert [name for name, each in model.named_modules() if not each.training] == ["last"]
    assert all(each.requires_grad and each.grad is None for each in model.parameters())


def test_a_model_that_hides_its_gradients_is_not_trusted():
    class Rounding(nn.Linear):
        def forward(self, pixels):
            return super().forward((255 * pixels.flatten(1)).round() / 255)

    model, pixels = Rounding(16, 2), torch.rand(10, 1, 4, 4)
    score = fade.evaluate(model, TensorDataset(pixels, model(pixels).argmax(dim=1)), epsilon=0.1)
    assert (score.robust_accuracy, score.report["trusted"]) == (0, False)
    assert any("cannot be trusted" in warning for warning in score.warnings)


def test_a_run_folder_gives_its_own_figures_or_those_on_a_dataset(tmp_path):
    run = train(tmp_path / "run", {"num-server-rounds": 1, "test-samples": 10})
    score = fade.evaluate(run, checks=False)
    for key in ("clean_accuracy", "robust_accuracy", "pgd_accuracy", "samples", "epsilon"):
        assert getattr(score, key) == summary(run)[key]
    pixels = torch.rand(3, 1, 28, 28)
    own = TensorDataset(pixels, fade.load_model(run)(pixels).argmax(dim=1))
    score = fade.evaluate(run, own, steps=1, checks=False)
    assert (score.clean_accuracy, score.samples, score.epsilon) == (1, 3, 0.15)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "give the attack's radius"),
        ({"epsilon": 4}, "did you mean 4/255"),
        ({"epsilon": 0.1, "attack": "cascade", "steps": 3}, "steps and restarts are PGD's"),
        ({"epsilon": 0.1, "attack": "auto-attack"}, "Did you mean 'autoattack'"),
        ({"epsilon": 0.1, "round": 2}, "only a run folder"),
    ],
)
def test_wrong_arguments_are_explained(options, words):
    with pytest.raises(FadeError, match=words):
        fade.evaluate(Net(), images(), **options)


def test_a_layer_that_writes_to_its_weights_in_eval_mode_does_so_in_a_copy():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += self.training - mode
            return super().train(mode)

    model = nn.Sequential(nn.Flatten(), Merging(432, 4))
    before = state_of(model)
    fade.evaluate(model, images(), epsilon=0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
