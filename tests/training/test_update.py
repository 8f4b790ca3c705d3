import copy
import gc
import weakref
from contextlib import nullcontext
from dataclasses import replace
from threading import Event

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, tiny
from reference import n_fgsm, plain_update
from torch import nn

from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.data.batches import Batch
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.architecture import Architecture, Part, Span, assemble, names_of
from fade_flower.core.options.choices import Choice
from fade_flower.core.partition.features import trace_features
from fade_flower.core.training import local
from fade_flower.core.training.attacks import AttackSpec, noise_like, pgd, summed_cross_entropy
from fade_flower.core.training.fast.update import FastUpdate
from fade_flower.core.training.local import Trainer
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.norms import norm_momentum
from fade_flower.core.training.recipe import RoundRecipe
from fade_flower.core.training.update import Rates, Update

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def fast_update(module, batches, recipe, memory_plan=MemoryPlan(), **speed):  # noqa: B008
    return FastUpdate(module, recipe, memory_plan, **speed).run(batches)


def bare_update(module, batches, recipe):
    return Update(module, recipe, MemoryPlan()).run(batches)


@pytest.mark.parametrize("update", [plain_update, bare_update, fast_update])
def test_one_step_by_hand(update):
    # The attack lowers the feature from 1 to 0.5, the module doubles it, and the head gives the
    # logits (1, 1). So dL/dlogits = (-0.5, 0.5). The head's penalty adds 2 * 0.25 of each weight.
    module = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 2))
    module[0].weight.data.fill_(2)
    module[1].weight.data = torch.tensor([[1.0], [0.0]])
    module[1].bias.data = torch.tensor([0.0, 1.0])
    recipe = RoundRecipe(
        AttackSpec(0.5, 1, 1, (0, 9)), 0.1, momentum=0.9, weight_decay=0.5, head_decay=0.25
    )
    loss = update(module, [Batch(torch.ones(2, 1), torch.zeros(2, dtype=torch.long), 0)], recipe)
    assert loss == pytest.approx(0.693147)
    assert module[0].weight.item() == pytest.approx(2 - 0.1 * (-0.5 * 0.5 + 0.5 * 2))
    assert module[1].weight.flatten().tolist() == pytest.approx(
        [1 - 0.1 * (-0.5 + 0.5), -0.1 * 0.5]
    )
    assert module[1].bias.tolist() == pytest.approx([0.1 * 0.5, 1 - 0.1 * (0.5 + 0.5)])


@pytest.mark.slow
@pytest.mark.parametrize("parts", ["alone", "with-the-baselines-parts", "n-fgsm"])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "memory_plan", [MemoryPlan(), MemoryPlan(chunks=3, sliced=True)], ids=["quick", "lean"]
)
@pytest.mark.parametrize(
    ("model", "norm", "span"),
    [
        ("cnn7-small", "batch", Span(0, 7)),
        ("cnn7-small", "group", Span(0, 3)),
        ("cnn7-small", "none", Span(2, 6)),
        ("resnet18", "batch", Span(2, 4)),
        ("vit-small", "batch", Span(0, 2)),
    ],
)
def test_fast_paths_give_the_reference_update(model, norm, span, memory_plan, device, parts):
    """In float64, where rounding cannot flip the sign of a gradient."""
    architecture = Architecture(model, DataSpec((3, 12, 12), tuple("abc")), norm)
    features = trace_features(architecture)
    torch.manual_seed(0)
    shape = features[span.stop].shape
    start = (
        architecture.build().state_dict() | architecture.build_head(span.stop, shape).state_dict()
    )
    plain = assemble(architecture.module(span, shape), start).to(device, torch.float64)
    fast = copy.deepcopy(plain)
    inputs = torch.rand(3, 6, *features[span.start].shape, dtype=torch.float64, device=device)
    steps = [
        Batch(batch, torch.arange(6, device=device) % 3, seed) for seed, batch in enumerate(inputs)
    ]
    has_head = span.stop < len(architecture.layers)
    attack = AttackSpec(0.1, 0.04, 3, features[span.start].bounds)
    recipe = RoundRecipe(attack, 0.05, 0.9, 0.01, 0.02 if has_head else None)
    if parts == "n-fgsm":
        cheap = replace(attack, steps=1, step_size=0.125, method=Choice("n-fgsm"))
        recipe = replace(recipe, attack=cheap)
    if parts == "with-the-baselines-parts":
        more = {"proximal_mu": 2, "output_decay": 1e-3 * has_head, "clean_share": 0.5}
        recipe = replace(recipe, attack=replace(attack, norm="l2"), **more)

    assert fast_update(fast, steps, recipe, memory_plan) == pytest.approx(
        plain_update(plain, steps, recipe)
    )
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=1e-7, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sliced", [False, True])
@pytest.mark.parametrize("model", ["cnn7-small", "resnet18", "vit-small"])
def test_an_attack_in_bfloat16_is_as_strong_and_stays_in_its_ball(model, sliced, device):
    module = Architecture(model, DataSpec((3, 8, 8), tuple("abc")), "batch").build().to(device)
    pixels, labels = torch.rand(12, 3, 8, 8, device=device), torch.arange(12, device=device) % 3
    with torch.no_grad(), norm_momentum(module, 1):
        module(pixels)
    recipe = RoundRecipe(AttackSpec(0.03, 0.01, 4), 0.05, 0.9, 0, None)
    update = FastUpdate(module, recipe, MemoryPlan(sliced=sliced), bfloat16=True)
    lowered = update.attack(
        pixels, labels, summed_cross_entropy, noise_like(pixels, 0), Rates.of(recipe), nullcontext
    )
    exact = pgd(module, pixels, labels, recipe.attack, seed=0)

    clean, *attacked = (F.cross_entropy(module.eval()(x), labels) for x in (pixels, lowered, exact))
    assert (attacked[0] - clean).item() == pytest.approx((attacked[1] - clean).item(), rel=0.05)
    assert not torch.equal(lowered, exact)
    assert (lowered - pixels).abs().max() <= 0.03 + 1e-7
    assert 0 <= lowered.min() <= lowered.max() <= 1


def test_n_fgsm_in_bfloat16_takes_nearly_the_same_step():
    module = Architecture("cnn7-small", DataSpec((3, 8, 8), tuple("abc")), "batch").build()
    pixels, labels = torch.rand(12, 3, 8, 8), torch.arange(12) % 3
    recipe = RoundRecipe(AttackSpec(0.03, 0.04, 1, method=Choice("n-fgsm")), 0.05, 0.9, 0, None)
    lowered = FastUpdate(module, recipe, MemoryPlan(), bfloat16=True).attack(
        pixels, labels, summed_cross_entropy, noise_like(pixels, 0), Rates.of(recipe), nullcontext
    )
    exact = n_fgsm(module, pixels, labels, recipe.attack, seed=0)
    assert 0.8 < torch.isclose(lowered, exact, atol=1e-6).float().mean() < 1


@pytest.fixture(scope="module")
def experiment():
    return RunExperiment(tiny({"budgets": "cuts=conv2+conv4", "epsilon": 0}))


def train_middle(experiment, tensors, memory_plan=MemoryPlan()):  # noqa: B008
    job = replace(experiment.job(1, 0, experiment.plans[0], Span(2, 4)), memory_plan=memory_plan)
    trainer = Trainer(experiment.settings, experiment.architecture, CPU)
    return trainer.train(job, experiment.data.shard(0), tensors, Event())


def test_nothing_outside_the_module_is_built_changed_or_given_a_gradient(experiment, monkeypatch):
    sent = experiment.start_tensors()
    before, built = copy.deepcopy(sent), []

    def spy(part, tensors, holding=Part.holding):
        built.append(holding(part, tensors))
        return built[-1]

    monkeypatch.setattr(Part, "holding", spy)
    monkeypatch.setattr(Architecture, "build", None)
    trained = train_middle(experiment, dict(sent)).tensors

    models = {tuple(name for name, _ in model.named_children()): model for model in built}
    assert models.keys() == {("conv1",), ("conv2",), ("conv3",), ("conv4",), ("head@conv4",)}
    for frozen in (models["conv1",], models["conv2",]):
        assert all(p.grad is None and not p.requires_grad for p in frozen.parameters())
    torch.testing.assert_close(sent, before, rtol=0, atol=0)
    assert {name.partition(".")[0] for name in trained} == {"conv3", "conv4", "head@conv4"}
    assert not any(torch.equal(tensor, before[name]) for name, tensor in trained.items())


def test_the_prefix_runs_once_for_each_batch(experiment):
    calls = []
    conv = experiment.architecture.layers[0].skeleton.conv1.conv
    with conv.register_forward_hook(lambda module, inputs, output: calls.append(len(output))):
        train_middle(experiment, experiment.start_tensors())
    assert calls == [8, 8]


def test_a_streamed_prefix_gives_the_same_update_and_is_gone_before_training(
    experiment, monkeypatch
):
    expected = train_middle(experiment, experiment.start_tensors()).tensors
    sent = experiment.start_tensors()
    frozen = [
        weakref.ref(sent[n].untyped_storage()) for n in names_of(experiment.architecture.layers[:2])
    ]
    gc.collect()
    alive = []

    def counting(*arguments, **options):
        alive.append(sum(storage() is not None for storage in frozen))
        return FastUpdate(*arguments, **options)

    monkeypatch.setattr(local, "FastUpdate", counting)
    trained = train_middle(experiment, sent, MemoryPlan(chunks=4, sliced=True, features_first=True))
    assert alive == [0]
    torch.testing.assert_close(trained.tensors, expected, rtol=1e-4, atol=1e-5)
