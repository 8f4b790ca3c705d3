from threading import Event

import pytest
import torch
from helpers import CPU, all_in, metrics, tiny, train, weights, write_tree

from fade_flower import FadeError
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.serving.preparing import prepared
from fade_flower.core.training.local import Trainer
from fade_flower.core.training.memory_plan import PLAIN

GIVEN = all_in(1, strategy="fedepth", budgets="3-modules", num_server_rounds=1, batch_size=32)


def test_a_client_trains_its_modules_in_turn_each_on_those_before_it():
    experiment = RunExperiment(tiny(GIVEN))
    trainer, [plan] = Trainer(experiment.settings, experiment.architecture, CPU), experiment.plans
    expected, flops = experiment.start_tensors(), 0
    for module in plan.modules:
        job = experiment.job(1, 0, plan, module)
        expected |= trainer.train(job, experiment.data.shard(0), dict(expected), Event()).tensors
        flops += 2 * experiment.costs.flops(module, job.memory_plan)
    torch.testing.assert_close(weights(run := train("a", GIVEN)), expected, rtol=0, atol=0)
    [line] = metrics(run)
    assert (line["layer_clients"], line["flops"]) == ([1] * 7, flops)
    assert line["bytes_up"] > sum(layer.bytes for layer in experiment.architecture.layers)


def test_a_budget_in_bytes_has_room_for_the_whole_model_too():
    given = GIVEN | {"batch-size": 50}
    costs = RunExperiment(tiny(given)).costs
    size = int(0.36 * costs.memory(costs.whole, PLAIN))
    strategy = prepared(experiment := RunExperiment(tiny(given | {"budgets": f"{size}B"})))
    strategy.plan_of = experiment.plan_of
    job = strategy.assign(1, 0)
    model = sum(layer.bytes for layer in experiment.architecture.layers)
    assert model + max(map(experiment.memory_of, job.stages)) < experiment.memory_of(job) <= size


@pytest.mark.slow
def test_a_budget_under_twice_the_model_is_refused():
    with pytest.raises(FadeError, match="under fedepth a client holds the whole model"):
        prepared(
            RunExperiment(
                tiny(
                    GIVEN
                    | {
                        "model": "vgg11",
                        "budgets": "60MiB",
                        "dataset": "folder",
                        "data-dir": write_tree("images", shape=(32, 32, 3)),
                    }
                )
            )
        )
