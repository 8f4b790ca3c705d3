import numpy as np
import pytest
import torch
from helpers import CPU, all_in, assert_all, metrics, start_of, tiny, train, weights

from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.data.images import Images
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.evaluation.accuracy import Score
from fade_flower.core.evaluation.stages import displacement
from fade_flower.core.models.architecture import Architecture, Span
from fade_flower.core.partition.cuts import packed_greedily
from fade_flower.core.training.attacks import AttackSpec
from fade_flower.methods import fedprophet

GIVEN = all_in(2, strategy="fedprophet", budgets="2-modules", batch_size=50, attack_steps=10)
GIVEN |= {"num-server-rounds": 6, "epsilon-ramp": 0}


@pytest.fixture
def validations(monkeypatch, script):
    """The server will see these pairs of clean and robust counts, and a displacement of 5."""

    def install(*pairs):
        scores = (Score(100, *pair) for pair in pairs)
        monkeypatch.setattr(fedprophet, "stage_score", lambda *given: next(scores))
        monkeypatch.setattr(fedprophet, "displacement", lambda *given: 5.0)
        return script(lambda call, name, tensor: tensor + 1)

    return install


def test_modules_train_in_turn_and_alpha_follows_the_mean_ratio(validations):
    # The first stage ends at a ratio of 2. Then come 2.2, over 5% more, and 1.8: a mean of 2.
    calls = validations((20, 10), (40, 20), (60, 30), (44, 20), (36, 20), (50, 40))
    run = train("a", GIVEN)
    jobs = [calls[number, 0].job for number in range(1, 7)]
    first, second = jobs[0].module, jobs[3].module
    assert [job.module for job in jobs] == [first] * 3 + [second] * 3
    assert (first.start, first.stop, second.stop) == (0, second.start, 7)
    attacks = [job.recipe.attack for job in jobs]
    assert [attack.norm for attack in attacks] == ["linf"] * 3 + ["l2"] * 3
    assert [attack.radius for attack in attacks] == pytest.approx([0.1] * 3 + [1.5, 2, 2])
    assert attacks[3].step_size == pytest.approx(1.5 / 4)
    assert [job.recipe.output_decay for job in jobs] == [1e-5] * 3 + [0] * 3
    for name in ("conv1.conv.weight", "fc2.linear.bias"):
        assert_all(weights(run)[name] - start_of()[name], 3)


@pytest.mark.slow
def test_each_stage_warms_up_and_alpha_moves_each_tenth_between_a_floor_and_no_cap(validations):
    # Stages of 20 rounds, of which 4 are clean and not validated. The first ends at a ratio of 2.
    given = {key: value for key, value in GIVEN.items() if key != "epsilon-ramp"}
    given |= {"num-server-rounds": 40, "strategy-options": "alpha = 0.9", "evaluate-every": 0}
    calls = validations(*[(2 * n, n) for n in range(1, 17)], *[(30, 30)] * 2, *[(90, 1)] * 14)
    train("a", given)
    radii = [calls[number, 0].job.recipe.attack.radius for number in range(1, 41)]
    assert radii[:24] == [0] * 4 + [0.1] * 16 + [0] * 4
    alphas = [0.9, 0.9, 1.0, 1.1, 1.2, 1.3, 1.4, 1.5]
    assert radii[24:] == pytest.approx([5 * alpha for alpha in alphas for _ in range(2)])


def test_a_stage_ends_with_its_best_model(validations):
    # In the second stage robust counts weigh double: 50 + 2 * 30 beats 70 + 2 * 15.
    validations((20, 10), (60, 30), (40, 20), (50, 30), (70, 15), (10, 5))
    run = train("a", GIVEN)
    assert_all(weights(run)["conv1.conv.weight"] - start_of()["conv1.conv.weight"], 2)
    assert_all(weights(run)["fc2.linear.bias"] - start_of()["fc2.linear.bias"], 1)
    assert not [name for name in weights(run) if "best/" in name]


def test_a_module_that_stalls_is_frozen_early(validations):
    validations((40, 20), (39, 20), *[(50, 25)] * 4)
    run = train("a", GIVEN | {"strategy-options": "patience = 1"})
    assert [line["stage"] for line in metrics(run)] == [0, 0, 1, 1, 1, 1]


def test_a_global_head_has_a_weight_for_each_channel_and_class():
    assert start_of({"head": "global"})["head@conv2.linear.weight"].shape == (10, 16)


def test_a_client_with_room_adds_the_modules_that_follow(validations):
    validations(*[(40, 20)] * 2)
    run = train("a", GIVEN | {"budgets": "50%:full, 50%:2-modules", "num-server-rounds": 2})
    first, second = metrics(run)
    cut = second["module_starts"][0]
    assert (first["module_starts"], sorted(first["module_stops"])) == ([0, 0], [cut, 7])
    assert (second["module_starts"], second["module_stops"]) == ([cut, cut], [7, 7])


@pytest.mark.slow
def test_its_modules_fit_budgets_of_both_kinds(validations):
    validations(*[(40, 20)] * 6)
    run = train("a", GIVEN | {"budgets": "50%:2-modules, 50%:7.7MiB"})
    for line in metrics(run):
        assert all(map(int.__le__, line["memory_bytes"], line["budget_bytes"]))


def test_two_modules_give_it_the_same_bytes_as_fade():
    fade, prophet = (RunExperiment(tiny(GIVEN | {"strategy": s})) for s in ("fade", "fedprophet"))
    assert prophet.plans[0].budget_bytes == fade.plans[0].budget_bytes


def test_cuts_are_packed_greedily_but_never_into_a_dead_end():
    sizes = [2, 2, 1, 3, 1]
    assert packed_greedily(5, lambda s: sum(sizes[slice(*s)]) <= 5) == (Span(0, 3), Span(3, 5))
    fitting = {Span(0, 1), Span(0, 2), Span(1, 3)}
    assert packed_greedily(3, fitting.__contains__) == (Span(0, 1), Span(1, 3))
    assert packed_greedily(4, fitting.__contains__) is None


def test_displacement_of_a_linear_layer(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from torch import nn\n"
        "def build(): return [nn.Sequential(nn.Flatten(), nn.Linear(2, 2)), nn.Linear(2, 2)]"
    )
    architecture = Architecture("mine:build", DataSpec((1, 1, 2), ("a", "b")), "batch")
    tensors = {
        name: torch.diag(torch.tensor([3.0, 4.0])) if tensor.ndim == 2 else tensor
        for name, tensor in architecture.build().state_dict().items()
    }
    images = Images.of(np.full((3, 1, 2), 128, np.uint8), np.zeros(3, int))
    found = displacement(
        architecture.layers, Span(0, 1), tensors, images, AttackSpec(0.1, 0.001, 1), CPU
    )
    assert found == pytest.approx(0.5)


def test_frozen_layers_get_no_stage_and_no_penalty():
    given = {"strategy": "fedprophet", "trainable": "from=fc1", "budgets": "3-modules"}
    run = train("a", given | {"strategy-options": "validation_samples = 4"})
    assert all(any(line["layer_clients"][-2:]) for line in metrics(run))
