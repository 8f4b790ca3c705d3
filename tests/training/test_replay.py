import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from reference import plain_update
from torch import nn

from fade_flower.core.data.batches import Batch
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.architecture import Architecture, Span
from fade_flower.core.options.choices import Choice
from fade_flower.core.training.attacks import AttackSpec
from fade_flower.core.training.fast import cuda
from fade_flower.core.training.fast.graph_engine import GraphEngine
from fade_flower.core.training.job import Job
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.recipe import RoundRecipe

RECIPE = RoundRecipe(AttackSpec(0.1, 0.04, 2), 0.05, 0.9, 0.01, None)
JOB = Job(0, 1, Span(0, 1), (3,), RECIPE, MemoryPlan(), "full")


@pytest.fixture
def device(any_gpu):
    return "cuda"


@pytest.fixture
def graphs(device):
    turns = cuda.Turns()
    record = partial(cuda.record_graph, turns=turns)
    with turns.taken():
        yield GraphEngine(record, most=2, bfloat16=False, compiler=None, batch_size=4)


def backbone(name="cnn7-small"):
    """Of a transformer's blocks, which are all alike, one is enough."""
    model = Architecture(name, DataSpec((3, 8, 8), tuple("abc")), "batch").build()
    return nn.Sequential(*model[:2], model[-1]) if name == "vit-small" else model


def assert_as_reference(graphs, module, job, device, size=4):
    """In float64, where rounding cannot flip the sign of a gradient."""
    plain = module.to(device, torch.float64)
    replayed = copy.deepcopy(plain)
    steps = [
        Batch(inputs, torch.randint(3, (size,), device=device), int(torch.randint(999, ())))
        for inputs in torch.rand(2, size, 3, 8, 8, dtype=torch.float64, device=device)
    ]
    assert graphs(replayed, steps, job) == pytest.approx(plain_update(plain, steps, job.recipe))
    torch.testing.assert_close(replayed.state_dict(), plain.state_dict(), rtol=1e-7, atol=1e-9)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("model", "changes", "memory_plan"),
    [
        ("cnn7-small", {}, MemoryPlan()),
        ("cnn7-small", {}, MemoryPlan(chunks=2, sliced=True)),
        ("cnn7-small", {"attack": AttackSpec(0, 0, 2)}, MemoryPlan()),
        (
            "cnn7-small",
            {"objective": Choice("trades"), "optimiser": "adamw", "gradient_clip": 0.5},
            MemoryPlan(),
        ),
        ("vit-small", {"optimiser": "relative-adamw"}, MemoryPlan()),
        (
            "cnn7-small",
            {"attack": AttackSpec(0.1, 0.04, 2, norm="l2"), "head_decay": 0.02, "proximal_mu": 2}
            | {"output_decay": 1e-3, "clean_share": 0.5},
            MemoryPlan(),
        ),
    ],
    ids=["plain", "lean", "no-attack", "trades-adamw", "transformer", "with-the-baselines-parts"],
)
def test_one_recording_gives_each_client_the_reference_update(
    graphs, device, model, changes, memory_plan
):
    recipe = replace(RECIPE, **changes)
    for share in (1, 0.5):  # Other weights, images, rate and radius.
        attack = replace(recipe.attack, radius=share * recipe.attack.radius, step_size=share / 25)
        own = replace(recipe, attack=attack, learning_rate=share / 20)
        assert_as_reference(
            graphs, backbone(model), replace(JOB, recipe=own, memory_plan=memory_plan), device
        )
    assert (len(graphs.pool.idle), graphs.notes) == (1, set())


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_one_recording_of_n_fgsm_follows_the_radius(graphs, device):
    for radius in (0.1, 0.05):
        attack = AttackSpec(radius, 1.25 * radius, 1, method=Choice("n-fgsm"))
        job = replace(JOB, recipe=replace(RECIPE, attack=attack))
        assert_as_reference(graphs, backbone(), job, device)
    assert (len(graphs.pool.idle), graphs.notes) == (1, set())


def test_other_kinds_get_slots_of_their_own_and_the_oldest_goes(graphs, device):
    longer = replace(JOB, recipe=replace(RECIPE, attack=replace(RECIPE.attack, steps=3)))
    for job, size in [(JOB, 4), (longer, 4), (JOB, 4), (JOB, 5)]:
        assert_as_reference(graphs, backbone(), job, device, size)
    kept = [(each.graph.recipe.attack.steps, len(each.graph.labels)) for each in graphs.pool.idle]
    assert kept == [(2, 4), (2, 5)]


@pytest.mark.gpu
def test_a_graph_outlives_the_one_that_shared_its_stream():
    turns = cuda.Turns()
    record = partial(cuda.record_graph, turns=turns)
    graphs = GraphEngine(record, most=33, bfloat16=False, compiler=None, batch_size=4)
    with turns.taken():
        for size in [*range(2, 42), *range(34, 42)]:
            module = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
            assert_as_reference(graphs, module, JOB, "cuda", size)
    assert not graphs.notes


def test_running_out_of_memory_once_does_not_end_recording(graphs, device):
    record, graphs.record = graphs.record, lambda step: torch.empty(2**60, dtype=torch.uint8)
    assert_as_reference(graphs, backbone(), JOB, device)
    graphs.record = record
    assert_as_reference(graphs, backbone(), JOB, device)
    assert (len(graphs.pool.idle), graphs.pool.capacity) == (1, 2)


class Branching(nn.Module):
    def forward(self, inputs):
        return inputs if inputs.sum() > 0 else -inputs


@pytest.mark.parametrize(
    ("odd", "said"), [(nn.Dropout(), "draws random numbers"), (Branching(), "depends on its data")]
)
def test_what_cannot_be_recorded_trains_without_and_says_so(graphs, device, odd, said):
    assert_as_reference(graphs, nn.Sequential(nn.Flatten(), odd, nn.Linear(192, 3)), JOB, device)
    [note] = graphs.notes
    assert said in note
    assert not graphs.pool.idle


@pytest.mark.slow
def test_all_slots_of_a_kind_share_one_compilation():
    graphs = []
    torch.compiler.reset()
    torch.manual_seed(0)

    def compiler(graph, inputs):
        graphs.append(graph)
        return graph

    for _ in range(2):
        engine = GraphEngine(
            lambda step: step, most=1, bfloat16=False, compiler=compiler, batch_size=4
        )
        assert_as_reference(engine, backbone(), JOB, "cpu")
    assert len(graphs) == 1


@pytest.mark.slow
def test_a_compiler_that_fails_costs_only_speed():
    graphs = GraphEngine(
        lambda step: step, most=2, bfloat16=False, compiler="missing", batch_size=4
    )
    assert_as_reference(graphs, backbone(), JOB, "cpu")
    assert len(graphs.pool.idle) == 1
    assert [note.partition(":")[0] for note in graphs.notes] == ["Going on without torch.compile"]
