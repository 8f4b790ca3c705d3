"""Any of our strategies as one that Flower's own `start` can run."""

import logging
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, cast

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy

from fade_flower.core.library.layers import Layers
from fade_flower.core.library.planning import checked
from fade_flower.core.library.recipe import Recipe
from fade_flower.core.models.architecture import blanks_of, released
from fade_flower.core.training.flower_config import followed
from fade_flower.core.updates.sums import BadUpdate
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.own_app.nodes import MOST_CLIENTS, CheckedGrid, Nodes
from fade_flower.federation.own_app.options import given_to
from fade_flower.federation.server.disk_limits import plan_for
from fade_flower.federation.server.failures import RoundLost
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.own_names import with_parent
from fade_flower.federation.strategies.choice import as_modular, strategy_of
from fade_flower.federation.wire.arrays import decode, encode, record_of
from fade_flower.federation.wire.messages import StorePlace

log = logging.getLogger("flwr")  # The app's own log, which `flwr run` shows.

USUAL_COHORT, LONGEST_WAIT = 10, 86_400


def strategy(
    method: str | Strategy,
    layers: Layers,
    recipe: Recipe | None = None,
    *,
    fraction_evaluate: float = 0,
    **settings: Any,
) -> Strategy:
    """Return a Flower strategy for [your own app](library.md#your-own-flower-app).

    The nodes run `client_app`. The strategy's `start` takes the model's `state_dict` as
    `initial_arrays`. The result and `evaluate_fn` get it back under the same names. The model in
    `layers` is not changed.

    - `method` is a [strategy's name](strategies.md), or an instance of your own or of Flower's.
    - `layers` is what `cut` gave.
    - `recipe` says how the clients train. What it leaves out is up to the method.
    - `fraction_evaluate` is the share of the nodes that get the model after each round, as under
      Flower's `FedAvg`. They need a function of yours under `@app.evaluate()`.
    - `settings` are `budgets`, which is `"full"` by default, `clients_per_round`, and
      [some others](library.md#settings).
    """
    given = given_to(method, checked(layers, recipe), settings)
    if not 0 <= fraction_evaluate <= 1:
        raise FadeError(f"fraction_evaluate: choose from 0 to 1, not {fraction_evaluate!r}.")
    return FadeFlower(None if isinstance(method, str) else method, layers, given, fraction_evaluate)


class FadeFlower(FedAvg):
    """Runs one of our strategies in Flower's own loop.

    It keeps the heads and the server's state to itself. Evaluation is `FedAvg`'s.
    """

    def __init__(
        self,
        method: Strategy | None,
        layers: Layers,
        given: Mapping[str, object],
        fraction_evaluate: float,
    ) -> None:
        super().__init__(min_evaluate_nodes=1, min_available_nodes=1)
        self.fraction_evaluate, self._layers, self._given = fraction_evaluate, layers, given
        self._expected = None
        if "num-clients" in given:
            one = {"num-clients": given["num-clients"], "clients-per-round": 1}
            self._expected = Settings.read(one).num_clients
        self._settings = self._settings_for(
            self._expected or MOST_CLIENTS, {}
        )  # Mistakes show at once.
        self._method = as_modular(method) if method else strategy_of(self._settings)

    def _settings_for(self, nodes: int, of_start: Mapping[str, object]) -> Settings:
        given = {"clients-per-round": min(USUAL_COHORT, nodes), **self._given, **of_start}
        given["num-clients"] = nodes
        # An instance names its parent itself, and may be of a class that cannot be imported.
        return Settings.read(given if "parent-strategy" in given else with_parent(given)).resolved()

    def _count_late_nodes(self) -> None:
        """Let the default cohort grow with the nodes that have joined late."""
        if (nodes := len(self._roster.nodes)) > self._roster.settings.num_clients:
            self._method.settings = self._roster.settings = self._settings_for(
                nodes, self._of_start
            )

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        **more: Any,
    ) -> Result:
        """Plan for the nodes that are there, and then run Flower's own loop, which gets `more`."""
        self._check_names(initial_arrays)
        self._roster = roster = self._gathered(grid)
        wait = min(timeout or LONGEST_WAIT, LONGEST_WAIT)
        of_start = {"num-server-rounds": num_rounds, "client-timeout": wait}
        of_start |= {} if "round-deadline" in self._given else {"round-deadline": wait}
        self._of_start = {**of_start, **followed(train_config or {})}
        nodes = max(len(roster.nodes), self._expected or 0)
        self._settings = roster.settings = self._settings_for(nodes, self._of_start)
        architecture = self._layers.with_heads(self._settings.head)
        experiment = Experiment(self._settings, architecture, None, roster.budgets)
        roster.admit_only(partial(plan_for, experiment))
        self._method.prepare(experiment)
        self._method.connect(roster)
        if self._method.keeps_state:
            self._method.store = StorePlace(run=uuid.uuid4().hex, folder="")
        start = experiment.start_tensors()
        self._arrays = encode({n: t for n, t in start.items() if n not in initial_arrays})
        self._given_back: Mapping[str, Array] = {}
        grid = cast(Grid, CheckedGrid(roster))
        return super().start(
            grid,
            initial_arrays,
            num_rounds,
            timeout,
            train_config,
            evaluate_config,
            evaluate_fn,
            **more,
        )

    def _gathered(self, grid: Grid) -> Nodes:
        least = self._settings.clients_per_round if "clients-per-round" in self._given else 1
        roster = Nodes(grid, self._settings, self._expected, least)
        try:
            roster.gather()
        except FadeError as error:
            if "query" not in str(error):
                raise
            advice = "The nodes must run the ClientApp that fade_flower.client_app makes."
            raise FadeError(f"{str(error).rstrip('.')}. {advice}") from None
        return roster

    def _check_names(self, arrays: ArrayRecord) -> None:
        advice = "Give ArrayRecord(model.state_dict()), of the model that was cut."
        blanks = blanks_of(self._layers.architecture.layers)
        for name in sorted(blanks.keys() ^ arrays.keys()):
            fault = "it lacks" if name in blanks else "the model has no"
            raise FadeError(f"initial_arrays: {fault} {name}. {advice}")
        try:
            tensors = decode(arrays)
        except BadUpdate as error:
            raise FadeError(f"initial_arrays: {error}. {advice}") from None
        for name, blank in blanks.items():
            if (tensors[name].shape, tensors[name].dtype) != (blank.shape, blank.dtype):
                raise FadeError(f"initial_arrays: {name} has another shape or type. {advice}")

    def summary(self) -> None:
        method, settings, nodes = self._method, self._settings, len(self._roster.nodes)
        cohort = min(settings.clients_per_round, nodes)
        log.info("\t├──> %s, with %d of %d nodes in a round", settings.strategy, cohort, nodes)
        for reason, count in Counter(self._roster.refusals()).items():
            log.warning("\t├──> %d more left out: %s", count, reason)
        plans = map(method.plan_of, self._roster.clients())
        for (label, text), count in Counter((p.label, method.describe(p)) for p in plans).items():
            log.info("\t├──> %d on %s: %s", count, label, text)
        log.info(
            "\t└──> local_steps = %s at batch_size = %d, under %d attack steps at epsilon = %.4g",
            *(settings.local_steps.written(), settings.batch_size),
            *(settings.attack_steps, settings.training_radius),
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        # What the app has left alone may stand in for other tensors, as measured BatchNorm does.
        back = self._given_back
        self._arrays |= {n: a for n, a in arrays.items() if n not in back or a.data != back[n].data}
        self._names, roster = list(arrays), self._roster
        roster.await_enough()
        self._count_late_nodes()
        messages = self._method.configure_train(server_round, record_of(self._arrays), config, grid)
        for message in messages:
            message.content["config"] = ConfigRecord({**config, "server-round": server_round})
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        try:
            arrays, metrics = self._method.aggregate_train(server_round, replies)
        except RoundLost as loss:
            log.warning("%s. The model stays as it was", str(loss).rstrip("."))
            return None, None
        self._arrays, model = dict(arrays), released(arrays)
        self._given_back = {name: model[name] for name in self._names}
        self._method.log_round({"round": server_round, **metrics})
        numbers = {key: value for key, value in metrics.items() if not isinstance(value, list)}
        return record_of(self._given_back), MetricRecord({**numbers})
