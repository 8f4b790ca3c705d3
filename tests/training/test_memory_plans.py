"""Each way to save memory, held to the plain update."""

import copy
from threading import Event

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, random_images, tiny, write_tree
from torch import nn

from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.data.batches import batches
from fade_flower.core.data.images import Images
from fade_flower.core.models.architecture import Span
from fade_flower.core.seeds import seeded_torch
from fade_flower.core.training.local import Trainer
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan
from fade_flower.core.training.norms import norms_in_pieces
from fade_flower.core.training.recomputing import Recomputed
from fade_flower.core.training.slices import in_slices
from fade_flower.core.training.stored import Stored

EXACT, MIDDLE = {"strategy": "fade-exact"}, Span(2, 5)
LEANEST = MemoryPlan(2, micro_batch=3, recomputed=4, recomputes_attack=True, frozen_weights="disk")

pytestmark = pytest.mark.usefixtures("float64")


def trained(changes, memory_plan, module=MIDDLE, start=lambda tensors: tensors):
    given = {"dataset": "folder", "data-dir": write_tree("images", count=9), "budgets": "full"}
    given |= {"num-clients": 1, "clients-per-round": 1, "split": "iid", "augment": True}
    experiment = RunExperiment(tiny(given | {"batch-size": 12} | changes))
    job = experiment.job(1, 0, experiment.plans[0], module, memory_plan)
    trainer = Trainer(experiment.settings, experiment.architecture, CPU)
    result = trainer.train(
        job, experiment.data.shard(0), start(experiment.start_tensors()), Event()
    )
    counters = [name for name in result.tensors if name.endswith("num_batches_tracked")]
    return {n: t for n, t in result.tensors.items() if n not in counters} | {"loss": result.loss}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    "changes",
    [
        EXACT,
        EXACT | {"objective": "trades", "optimizer": "adamw", "gradient-clip": 0.1},
        EXACT | {"trainable": "lora", "proximal-mu": 0.1, "threat": "l2"},
        {"strategy": "fade-plus"},
        {"strategy": "fade", "output-decay": 0.01},
    ],
    ids=["exact", "trades", "lora", "pixels", "features"],
)
def test_without_batch_norm_all_of_them_together_change_nothing(changes):
    changes = changes | {"norm": "group"}
    assert_same(trained(changes, LEANEST), trained(changes, PLAIN))


def test_a_batch_that_does_not_divide_counts_each_image_once():
    changes = EXACT | {"norm": "none", "batch-size": 11}
    assert_same(trained(changes, MemoryPlan(micro_batch=4)), trained(changes, PLAIN))


@pytest.mark.parametrize("changes", [EXACT, {"strategy": "fade-plus", "objective": "mart"}])
@pytest.mark.parametrize("sliced", [False, True])
def test_recomputing_and_the_disk_leave_batch_norm_and_its_statistics_alone(changes, sliced):
    memory_plan = MemoryPlan(2, sliced, recomputed=4, recomputes_attack=True, frozen_weights="disk")
    assert_same(trained(changes, memory_plan), trained(changes, PLAIN))


def test_a_simulation_takes_batch_norm_in_the_pieces_that_a_device_would():
    # Without an attack, which on a device sees the statistics that earlier pieces have moved.
    changes = EXACT | {"train-epsilon": 0}
    on_device = trained(changes, LEANEST)
    assert_same(trained(changes, LEANEST.simulated(has_batch_norm=True)), on_device)
    assert abs(trained(changes, PLAIN)["loss"] - on_device["loss"]) > 1e-5
    assert LEANEST.simulated(has_batch_norm=False) == PLAIN


def test_batch_norm_in_pieces_by_hand():
    norm = nn.BatchNorm1d(1, eps=1e-30, momentum=0.75)
    with norms_in_pieces(norm, 1, norm_batch=2):
        outputs = norm(torch.tensor([[0.0], [2], [10], [30]]))
    assert outputs.flatten().tolist() == pytest.approx([-1, 1, -1, 1])
    # Each piece moves it half of the way, to 1 and then to 20. So a quarter of the start is left.
    assert (norm.running_mean.item(), norm.momentum) == (10.25, 0.75)
    assert "forward" not in vars(norm)


@pytest.mark.parametrize("place", ["half", "rounded"])
def test_half_precision_only_rounds_the_frozen_matrices(place):
    def rounded(tensors):
        frozen = (
            "conv1.conv.weight",
            "conv2.conv.weight",
            "fc1.linear.weight",
            "fc2.linear.weight",
        )
        return tensors | {name: tensors[name].half().double() for name in frozen}

    found = trained(EXACT, MemoryPlan(frozen_weights=place))
    assert_same(found, trained(EXACT, PLAIN, start=rounded))
    assert 0 < abs(found["loss"] - trained(EXACT, PLAIN)["loss"]) < 0.01


def test_a_recomputed_layer_drops_what_it_dropped_and_may_overwrite_its_input():
    layer = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 9), nn.BatchNorm1d(9), nn.Dropout())
    inputs = torch.randn(5, 4, requires_grad=True)

    def results(model, own):
        with seeded_torch(3):
            outputs = model(inputs * 1)
        inputs.grad = None
        outputs.square().sum().backward()
        return outputs, inputs.grad, [p.grad for p in own.parameters()], own.state_dict()

    twin = copy.deepcopy(layer)
    assert_same(results(Recomputed(twin, in_eval=False), twin), results(layer, layer))


def test_stored_weights_are_loaded_for_each_pass_and_never_saved():
    source, loads, saved = torch.randn(3, 4).half(), [], []
    weight = Stored(source, torch.float64, CPU, lambda: loads.append(1))
    inputs = torch.randn(2, 4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        outputs = F.linear(inputs, weight)
    assert (len(loads), [type(each) for each in saved]) == (1, [Stored])
    outputs.sum().backward()
    assert len(loads) == 2
    assert_same(inputs.grad, source.double().sum(dim=0).expand(2, 4))


def test_a_lone_image_is_doubled_and_counts_once():
    images = Images.of(random_images(5), np.arange(5))
    how = {"augment": False, "device": CPU, "steps": 1, "micro_batch": 2}
    pieces = list(batches(images, 5, np.random.default_rng(0), **how))
    assert [len(each.labels) for each in pieces] == [2, 2, 2]
    assert [tuple(each.piece) for each in pieces] == [(0, 0.4, 0), (1, 0.4, 0), (2, 0.2, 1)]
    assert {label for each in pieces for label in each.labels.tolist()} == set(range(5))


@pytest.mark.parametrize("sliced", [False, True])
def test_what_runs_again_in_the_backward_pass_keeps_its_autocast(sliced):
    def block(channels):
        return nn.Sequential(nn.Conv2d(channels, 8, 3), nn.BatchNorm2d(8), nn.ReLU())

    plain = nn.Sequential(block(3), block(8)).float().eval()
    lean = nn.Sequential(*(Recomputed(each, in_eval=True) for each in plain))
    inputs = torch.rand(2, 3, 8, 8, dtype=torch.float32, requires_grad=True)

    def gradient(model):
        with torch.autocast("cpu", torch.bfloat16):
            outputs = model(inputs)
        return torch.autograd.grad(outputs.float().square().sum(), inputs)[0]

    expected = gradient(plain)
    # Slices add up their gradients in another order, and bfloat16 has 8 bits.
    tolerance = 2**-6 * expected.abs().max().item() * sliced
    found = gradient(in_slices(lean) if sliced else lean)
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
