"""What a user's strategy can choose, read and declare, and two papers that are built on that."""

import ast
import inspect
from pathlib import Path

import pytest
from helpers import all_in, assert_all, metrics, start_of, summary, tiny, train, weights

from fade_flower import FadeError
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.serving.preparing import prepared
from fade_flower.methods import calfat, sfat
from fade_flower.strategies import ClientReport, Span

ONE_ROUND = all_in(3, budgets="full", num_server_rounds=1, strategy="mine:Mine")
PRIVATE = {"norm": "group", "dp-noise-multiplier": 1, "strategy": "mine:Mine"}


def write(body):
    Path("mine.py").write_text(
        f"from fade_flower.strategies import Fade\nclass Mine(Fade):\n{body}"
    )


def test_steps_and_objective_options_reach_each_client(script):
    calls = script(lambda call, name, tensor: tensor)
    write(
        "    def choose_steps(self, server_round, client): return client or None\n"
        "    def choose_objective_options(self, server_round, client): return {'beta': client}"
    )
    run = train("a", ONE_ROUND | {"objective": "trades", "local-steps": 5})
    assert [calls[1, client].steps for client in range(3)] == metrics(run)[0]["local_steps"]
    assert metrics(run)[0]["local_steps"] == [5, 1, 2]
    assert calls[1, 2].job.recipe.objective.options == '{"beta": 2}'


@pytest.mark.parametrize("aggregation", ["mean", "fednova"])
def test_a_weight_can_follow_what_the_client_reported(script, aggregation):
    script(lambda call, name, tensor: tensor * 0 + call.job.client + 1, loss=lambda job: job.client)
    write("    def choose_weight(self, r, client): return self.client_reports[client].loss")
    run = train("a", ONE_ROUND | {"aggregation": aggregation})
    assert_all(weights(run)["fc1.linear.weight"], (0 * 1 + 1 * 2 + 2 * 3) / 3)


@pytest.mark.parametrize(
    ("body", "changes", "said"),
    [
        ("choose_weight(self, r, c): return -1", {}, "choose_weight gave -1"),
        ("choose_weight(self, r, c): return 1", {"aggregation": "median"}, "ignores weights"),
        ("choose_weight(self, r, c): return 1", {"secure-aggregation": True}, "single updates"),
        ("choose_steps(self, r, c): return 0.5", {}, "choose_steps gave 0.5"),
        ("choose_objective_options(self, r, c): return {'beta': 1}", {}, "takes none"),
    ],
)
def test_a_choice_that_cannot_hold_is_refused(script, body, changes, said):
    script(lambda call, name, tensor: tensor)
    write(f"    def {body}")
    with pytest.raises(FadeError, match=said):
        train("a", ONE_ROUND | changes, nodes=3)


def test_each_rounds_metrics_reach_the_hook_and_its_failure_costs_no_round(script, log):
    script(lambda call, name, tensor: tensor)
    write(
        "    seen = []\n"
        "    def log_round(self, metrics):\n"
        "        self.seen.append(dict(metrics))\n"
        "        raise OSError('the dashboard is down')"
    )
    run = train("a", ONE_ROUND | {"num-server-rounds": 2, "evaluate-every": 1})
    import mine

    for seen, line in zip(mine.Mine.seen, metrics(run), strict=True):
        assert "validation_robust_accuracy" in line
        assert seen.items() >= line.items()
    assert summary(run)["status"] == "finished"
    assert "the dashboard is down" in log.text


def test_privacy_goes_by_what_a_strategy_declares():
    def is_accepted(body):
        source = f"from fade_flower.strategies import Fade\nclass Mine(Fade):\n{body}"
        Path(f"{(name := f'mine{len(source)}')}.py").write_text(source)
        try:
            return bool(prepared(RunExperiment(tiny(PRIVATE | {"strategy": f"{name}:Mine"}))))
        except FadeError as error:
            assert "cannot bound one client's effect" in str(error)  # noqa: PT017
            return False

    choosing = "    def choose_module(self, server_round, client, modules): return modules[0]\n"
    assert is_accepted("    pass")
    assert not is_accepted(choosing)
    assert is_accepted(choosing + "    supports_privacy = True")


def test_a_strategy_sees_only_noised_sums(script):
    script(lambda call, name, tensor: tensor)
    write("    def combine(self, r, current, updates): return super().combine(r, current, updates)")
    given = PRIVATE | all_in(4, budgets="full", num_server_rounds=1, dp_clipping_norm=2)
    moved = weights(train("a", given))["conv5.conv.weight"] - start_of(given)["conv5.conv.weight"]
    assert moved.std().item() == pytest.approx(1 * 2 / 4, rel=0.05)


def test_sfat_raises_the_least_weighted_loss_of_each_module():
    strategy, first, last = sfat.SFAT(alpha=1 / 3), Span(0, 2), Span(2, 7)
    reports = [(first, 10, 3), (first, 20, 2), (first, 10, 5), (last, 10, 0.2), (last, 10, 0.1)]
    reports.append((Span(0, 7), 10, 0))
    strategy.client_reports = {
        client: ClientReport(module, samples, 1, loss)
        for client, (module, samples, loss) in enumerate(reports)
    }
    # (1 + 1/3) / (1 - 1/3) is 2. A client that is alone on its module has nobody to outweigh.
    found = [strategy.choose_weight(1, client) for client in range(6)]
    assert found == pytest.approx([20, 20, 10, 10, 20, 10])


@pytest.mark.parametrize("module", [sfat, calfat])
def test_the_two_papers_are_short_and_use_only_the_public_interface(module):
    source = inspect.getsource(module)
    assert len(source.splitlines()) < 40
    nodes = list(ast.walk(ast.parse(source)))
    ours = {n.module for n in nodes if isinstance(n, ast.ImportFrom) and "fade" in n.module}
    assert ours <= {"fade_flower.parts", "fade_flower.strategies"}
    assert not any(isinstance(n, ast.Attribute) and n.attr.startswith("_") for n in nodes)


def test_more_steps_than_planned_do_not_pile_up_features(script):
    calls = script(lambda call, name, tensor: tensor)
    write(
        "    def choose_module(self, r, client, modules): return modules[-1]\n"
        "    def choose_steps(self, r, client): return 200 if client else None"
    )
    train("a", ONE_ROUND | {"budgets": "4-modules", "local-steps": 1, "batch-size": 50})
    assert [calls[1, c].job.memory_plan.features_first for c in range(3)] == [True, False, False]
