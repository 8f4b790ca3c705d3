"""Compiled attacks, with the real inductor."""

import copy
from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fade_flower.core.data.batches import Batch
from fade_flower.core.models.architecture import Span
from fade_flower.core.models.heads import build_head
from fade_flower.core.training.attacks import AttackSpec
from fade_flower.core.training.fast import compiling
from fade_flower.core.training.fast.graph_engine import GraphEngine
from fade_flower.core.training.job import Job
from fade_flower.core.training.local import eager
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.recipe import RoundRecipe

JOB = Job(
    0,
    1,
    Span(0, 1),
    (3,),
    RoundRecipe(AttackSpec(0.1, 0.06, 2), 0.05, 0.9, 0, None),
    MemoryPlan(),
    "",
)


class OwnPools(nn.Module):
    """Each has a window that overhangs a side of 7."""

    def __init__(self):
        super().__init__()
        self.head, self.layer = build_head((32, 7, 7), 10).pool, nn.AvgPool2d(3, ceil_mode=True)

    def forward(self, inputs):
        padded = F.avg_pool2d(inputs, (4, 2), (2, 2), padding=(1, 1), ceil_mode=True)
        runs = F.avg_pool1d(inputs.flatten(2), 5, ceil_mode=True)
        return torch.cat(
            [t.flatten(1) for t in (self.head(inputs), self.layer(inputs), padded, runs)], 1
        )


def gradient(model, inputs):
    outputs = model(inputs := inputs.clone().requires_grad_())
    return torch.autograd.grad(outputs.square().sum(), inputs)[0]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inductor_gets_the_gradient_of_overhanging_pools_right(device):
    model, inputs = OwnPools(), torch.rand(2, 2, 7, 7, device=device)
    from torch._inductor import config

    # Trying out the processor's vector units, and their headers, would take most of the time.
    quick = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    with config.patch(quick):
        got = gradient(compiling.Compiled(model, "inductor"), inputs)
    torch.testing.assert_close(got, gradient(model, inputs))


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_the_mended_pool_is_the_same_function(axes):
    pool, inputs = getattr(F, f"avg_pool{axes}d"), torch.rand(1, 2, *(7, 6, 5)[:axes])
    switch = False, True
    for options in product((2, 3, 4), (None, 2, (3,) * axes), (0, 1, (1,) * axes), switch, switch):
        expected = pool(inputs, options[0], options[1] or (), *options[2:])
        torch.testing.assert_close(compiling._average_pool(pool, inputs, *options), expected)


@pytest.mark.parametrize(
    ("features", "stored"), [((32, 7, 7), F.avg_pool2d), ((1001,), F.avg_pool1d)]
)
def test_a_head_pools_as_stored_ones_did_to_the_bit(features, stored):
    pool, inputs = build_head(features, 10).pool, torch.rand(2, *features)
    assert torch.equal(pool(inputs), stored(inputs, 2, ceil_mode=True))
    assert not pool.count_include_pad


def bending(share):
    """A compiler whose code gives the right outputs, and mixes up this share of the gradient."""

    def compiler(graph, examples):
        def bent(inputs):
            mixed = inputs + share * inputs.flip(-1)
            return mixed + (inputs - mixed).detach()

        return lambda *given: graph(*(bent(t) if t.requires_grad else t for t in given))

    return compiler


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("share", "path"), [(0.03, "compiled"), (0.3, "cuda-graph")])
def test_a_compiled_gradient_that_is_off_by_more_than_rounding_is_not_used(share, path):
    graphs = GraphEngine(
        lambda step: step, most=2, bfloat16=False, compiler=bending(share), batch_size=4
    )
    module = nn.Sequential(nn.Flatten(), nn.Linear(48, 3))
    expected, batches = (
        copy.deepcopy(module),
        [Batch(torch.rand(4, 3, 4, 4), torch.arange(4) % 3, 0)],
    )
    graphs(module, batches, JOB)
    assert graphs.paths[JOB.kind] == {path}
    if path == "cuda-graph":
        eager(expected, batches, JOB)
        torch.testing.assert_close(module.state_dict(), expected.state_dict())
        assert graphs.notes == {
            "Going on without torch.compile: its input gradient differs from the eager step's"
        }


@pytest.mark.slow
def test_a_graph_that_fails_only_when_compiled_steps_down_by_one():
    def record(step):
        return (lambda: None) if step.__self__.update.compiler else step

    graphs = GraphEngine(record, most=2, bfloat16=True, compiler=bending(0), batch_size=4)
    batches = [Batch(torch.rand(4, 3, 4, 4), torch.arange(4) % 3, 0)]
    for client in range(2):
        graphs(nn.Sequential(nn.Flatten(), nn.Linear(48, 3)), batches, replace(JOB, client=client))
    assert graphs.paths[JOB.kind] == {"eager", "cuda-graph"}
    assert graphs.notes == {"Going on without torch.compile: its replay gave no finite loss"}
