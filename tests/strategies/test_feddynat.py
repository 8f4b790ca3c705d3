"""The three forms of FedDynAT, and FedRBN."""

import pytest
import torch
from helpers import CPU, all_in, assert_all, metrics, start_of, summary, tiny, train, weights

from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.training import norms
from fade_flower.core.training.local import Trainer
from fade_flower.core.training.memory_plan import MemoryPlan

WEIGHT, MEAN, VARIANCE = "conv2.conv.weight", "conv2.norm.running_mean", "conv2.norm.running_var"
HALF = all_in(4, budgets="50%:full, 50%:2-modules", epsilon_ramp=0, num_server_rounds=1)


def able():
    experiment = RunExperiment(tiny(HALF))
    return [client for client in range(4) if experiment.plan_of(client).is_whole]


def moved(run):
    return weights(run)[WEIGHT] - start_of()[WEIGHT]


def test_full_feddynat_takes_fewer_steps_each_round(script):
    script(lambda call, name, tensor: tensor + call.steps)
    run = train("a", HALF | {"strategy": "feddynat", "local-steps": 8, "num-server-rounds": 4})
    # 8 * 0.5^(0, 1/4, 2/4, 3/4), rounded.
    assert [line["local_steps"] for line in metrics(run)] == [[n] * 4 for n in (8, 7, 6, 5)]
    assert_all(moved(run), 26)


def test_under_partial_feddynat_small_clients_train_on_clean_images(script):
    calls = script(lambda call, name, tensor: tensor + call.job.recipe.attack.radius)
    assert_all(moved(train("a", HALF | {"strategy": "feddynat-partial"})), 0.1 / 2)
    assert [c for c in range(4) if calls[1, c].job.recipe.attack.radius] == able()


def test_under_drop_small_clients_are_never_sampled(script):
    script(lambda call, name, tensor: tensor + 2**call.job.client)
    run = train("a", HALF | {"strategy": "feddynat-drop"})
    assert metrics(run)[0]["clients"] == able()
    assert_all(moved(run), sum(2**client for client in able()) / 2)
    assert summary(run)["costs"]["jobs_over_budget"] == 0


@pytest.mark.slow
def test_fedrbn_lends_adversarial_statistics_by_the_papers_formula(script, monkeypatch):
    def measuring(mean, variance):
        def measure(parts, tensors, pixels, sliced):
            values = {"running_mean": mean, "running_var": variance, "num_batches_tracked": 0}
            names = (name for part in parts for name in part.statistics)
            return {n: torch.full_like(tensors[n], values[n.rpartition(".")[2]]) for n in names}

        monkeypatch.setattr(norms, "measure", measure)

    def adversarial(call, name, tensor):
        """The donors end with 3 and 5. What the others have must not count."""
        value = dict(zip(donors, (3, 5), strict=True)).get(call.job.client, 100)
        return torch.full_like(tensor, value) if "running" in name else tensor

    donors, calls = able(), script(adversarial)
    measuring(mean=2, variance=4)
    run = train("a", given := HALF | {"strategy": "fedrbn"})
    shares = [calls[1, client].job.recipe.clean_share for client in range(4)]
    assert shares == [0.5 * (client in donors) for client in range(4)]

    measuring(mean=7, variance=9)
    experiment = RunExperiment(tiny(given))
    trainer = Trainer(experiment.settings, experiment.architecture, CPU)
    clean, attacked = trainer.test_statistics(
        0, experiment.data.shard(0), weights(run), MemoryPlan()
    )
    assert_all(clean[MEAN], 7)
    assert_all(attacked[MEAN], 4 + 0.1 * (7 - 2))
    assert_all(attacked[VARIANCE], 4 * (9 / 4) ** 0.1)
    assert "oracle" in summary(run)["caveat"]


@pytest.mark.parametrize(("sharing", "on_the_server"), [("auto", 0), ("dual", 2)])
def test_under_fedrbn_scale_and_shift_stay_on_the_client(script, sharing, on_the_server):
    calls = script(lambda call, name, tensor: tensor + ("running" not in name))
    given = HALF | {"strategy": "fedrbn", "norm-sharing": sharing, "num-server-rounds": 2}
    run, shift = train("a", given), "conv2.norm.bias"
    assert_all(calls[2, 0].start[shift], 1)
    assert_all(weights(run)[shift], on_the_server)
    assert_all(moved(run), 2)


def test_measured_statistics_are_those_of_the_batch():
    experiment = RunExperiment(tiny())
    tensors, pixels = experiment.start_tensors(), torch.rand(6, 1, 28, 28)
    model = experiment.architecture.build()
    model.load_state_dict(tensors, strict=False)
    outputs = model.conv2.conv(model.conv1(pixels)).detach()
    found = norms.measure(experiment.architecture.layers, tensors, pixels, sliced=False)
    assert found[MEAN] == pytest.approx(outputs.mean(dim=(0, 2, 3)), abs=1e-5)
    assert found[VARIANCE] == pytest.approx(outputs.var(dim=(0, 2, 3)), abs=1e-5)
    assert_all(tensors[MEAN], 0)
