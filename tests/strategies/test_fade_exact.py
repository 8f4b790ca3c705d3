from collections import Counter
from threading import Event
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, all_in, metrics, tiny, train, weights, write_tree

from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.serving.preparing import prepared
from fade_flower.core.models.architecture import Span, assemble, names_of
from fade_flower.core.training.attacks import pgd
from fade_flower.core.training.local import Trainer
from fade_flower.core.training.memory_plan import MemoryPlan

EXACT = {"strategy": "fade-exact"}


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("module", [Span(0, 2), Span(2, 5), Span(5, 7)])
@pytest.mark.parametrize("memory_plan", [MemoryPlan(), MemoryPlan(2, sliced=True)])
def test_a_modules_gradient_is_the_whole_models(module, memory_plan):
    given = {"dataset": "folder", "data-dir": write_tree("images", count=50), "budgets": "full"}
    given |= {"local-steps": 1, "weight-decay": 0, "learning-rate-decay": 0, "logit-adjustment": 0}
    experiment = RunExperiment(tiny(given | EXACT | {"recipe": "textbook"}))
    architecture, shard = experiment.architecture, experiment.data.shard(0)
    job = experiment.job(1, 0, experiment.plans[0], module, memory_plan)
    trainer, start = Trainer(experiment.settings, architecture, CPU), experiment.start_tensors()
    trained = trainer.train(job, shard, dict(start), Event()).tensors
    torch.testing.assert_close(start, experiment.start_tensors(), rtol=0, atol=0)

    whole = assemble(architecture.layers, experiment.start_tensors()).train()
    pixels, labels, seed, _ = next(trainer.batches(shard, "batches", 1, 0))
    attacked = pgd(whole, pixels, labels, job.recipe.attack, seed=seed)
    F.cross_entropy(whole(attacked), labels).backward()
    torch.optim.SGD(whole.parameters(), lr=0.07).step()
    own = names_of(architecture.layers[module.start : module.stop])
    expected = {name: whole.state_dict()[name] for name in own}
    torch.testing.assert_close(trained, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("cohort", [2, 3, 4])
def test_every_layer_is_trained_as_evenly_as_the_cohort_allows(script, cohort):
    script(lambda call, name, tensor: tensor)
    run = train("a", all_in(cohort, budgets="3-modules", num_server_rounds=6) | EXACT)
    counts = torch.tensor([line["layer_clients"] for line in metrics(run)])
    assert (counts.amax(dim=1) - counts.amin(dim=1)).max() == (cohort % 3 > 0)
    assert counts.sum(dim=0).tolist() == [2 * cohort] * 7
    # No client keeps to one module, whose layers would then see only its images.
    assert len(Counter(line["module_starts"][0] for line in metrics(run))) > 1
    assert not any(name.startswith("head@") for name in weights(run))


def test_its_plan_counts_the_whole_model():
    exact, heads = (RunExperiment(tiny({"budgets": "3-modules"} | more)) for more in (EXACT, {}))
    assert exact.plans[0].modules == heads.plans[0].modules
    costs, (first, *_, last) = exact.costs, exact.plans[0].modules
    joint = costs.memory(costs.whole, MemoryPlan())
    # The first module's gradient comes through every layer's activations.
    assert 0.6 * joint < costs.memory(first, MemoryPlan()) < joint
    assert heads.plans[0].budget_bytes < exact.plans[0].budget_bytes
    assert costs.memory(last, MemoryPlan()) > sum(p.bytes for p in exact.architecture.layers)


@pytest.mark.slow
@pytest.mark.parametrize(
    "part", [{"dp-noise-multiplier": 1, "norm": "group"}, {"secure-aggregation": True}]
)
def test_it_works_under_privacy(part):
    run = train("a", all_in(6, budgets="2-modules") | EXACT | part, nodes=6)
    assert [line["layer_clients"] for line in metrics(run)] == [[3] * 7] * 2


@pytest.mark.parametrize(
    ("given", "modules", "jobs"),
    [
        (all_in(6, budgets="3-modules", secure_aggregation=True), 3, 6 * 12 // 3),
        (all_in(4, budgets="50%:full, 50%:4-modules"), 4, 2 * 12 // 4),
    ],
    ids=["in-masked-groups", "beside-whole-clients"],
)
def test_the_modules_take_turns(given, modules, jobs):
    strategy = prepared(experiment := RunExperiment(tiny(given | EXACT)))
    strategy.roster = SimpleNamespace(
        clients=lambda: list(range(given["num-clients"])), least_group=3
    )
    strategy.plan_of = experiment.plan_of
    dealt = Counter(job.module for at in range(1, 13) for job in strategy.jobs(at))
    del dealt[experiment.costs.whole]
    assert list(dealt.values()) == [jobs] * modules


def test_a_clean_phase_does_not_hide_the_attack_from_estimates():
    at_once, later = (RunExperiment(tiny(EXACT | {"epsilon-delay": d})).costs for d in (0, 0.5))
    assert later.flops(Span(0, 2), MemoryPlan()) == at_once.flops(Span(0, 2), MemoryPlan())
