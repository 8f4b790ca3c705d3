"""Any of Flower's strategies, such as FedAdam or Krum, over our clients, checks and resume.

Such a strategy takes a node for a client. So it is shown the round's cohort as if those were the
nodes, and each client's update as a reply of its own.
"""

import logging
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import cast

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Bulyan, FedMedian, FedTrimmedAvg, MultiKrum, Strategy

from fade_flower.core.models.architecture import Tensors, under
from fade_flower.core.options import values
from fade_flower.core.seeds import draw_seed
from fade_flower.core.training.flower_config import FOLLOWED, following
from fade_flower.core.training.job import Job
from fade_flower.core.updates.aggregation import Updates
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.settings.presets import PLAIN_SERVER
from fade_flower.federation.strategies import attributes
from fade_flower.federation.strategies.fedavg import FedAvg
from fade_flower.federation.wire.arrays import decode, encode
from fade_flower.federation.wire.messages import ARRAYS

log = logging.getLogger(__name__)

# Node 1 is the SuperLink.
FIRST_NODE = 2
INNER, CONFIG = "inner/", "config/"


@dataclass(frozen=True)
class _CohortGrid:
    clients: list[int]

    def get_node_ids(self) -> list[int]:
        return [FIRST_NODE + client for client in self.clients]


class FlowersOwn(FedAvg):
    norm_sharings = ("mean",)
    needs_single_updates = True

    def __init__(self, inner: Strategy) -> None:
        self.inner, self.fresh = inner, attributes.saved(inner)

    def prepare(self, experiment: Experiment) -> None:
        super().prepare(experiment)
        self.require("aggregation", "mean", because="it combines the updates itself")
        for key, value in PLAIN_SERVER.items():
            self.require(key, value, because="it takes the server's step itself")
        if experiment.costs.needs and experiment.costs.needs.shared:
            raise FadeError(
                f"objective: {self.settings.objective} shares tensors with the server, which "
                f"{self.settings.strategy} does not combine. Choose one of our strategies."
            )
        self._check_nothing_dropped()
        active = self.settings.num_clients - len(self.settings.withdrawn_clients)
        self._check_enough(cohort := min(active, self.settings.clients_per_round))
        self._check_outvoted(cohort)
        # Flower's optimisers cannot step an integer, and none is needed: they only count batches.
        layers = experiment.architecture.layers
        blanks = ((n, t) for part in layers for n, t in part.blanks.items() if n not in part.frozen)
        self.names = [name for name, blank in blanks if blank.is_floating_point()]
        self.trainable = {name for layer in layers for name in layer.trainable}

    def _check_nothing_dropped(self) -> None:
        options = values.options(self.settings.strategy_options)
        if "eta_l" in options and self.settings.strategy.startswith("flwr."):
            raise FadeError(
                "strategy-options: Flower never sends eta_l to the clients. "
                "Set learning-rate in its place."
            )
        if type(self.inner).start is not Strategy.start:
            raise FadeError(
                f"strategy: nothing would call {type(self.inner).__name__}.start, since a run has "
                "its own loop. Set the clients' config in configure_train."
            )

    def _check_enough(self, clients: int) -> None:
        """Refuse a strategy that wants more nodes than a round has, as it would wait for ever."""
        for option in ("min_available_nodes", "min_train_nodes"):
            if (wanted := getattr(self.inner, option, 0)) > clients:
                raise FadeError(
                    f"strategy-options: {option} is {wanted}, but a round has {clients} clients. "
                    "Lower it, or raise clients-per-round if more clients can take part."
                )

    def _check_outvoted(self, cohort: int) -> None:
        """Refuse, or warn of, a robust rule with too few updates to set the faulty ones aside."""
        inner, name = self.inner, type(self.inner).__name__
        sampled = int(cohort * getattr(inner, "fraction_train", 1))
        updates = max(sampled, getattr(inner, "min_train_nodes", 0))
        match inner:
            case Bulyan(num_malicious_nodes=faulty):
                needed = 4 * faulty + 3
            case MultiKrum(num_malicious_nodes=faulty):
                needed = 2 * faulty + 3
            case FedMedian():
                needed = 3
            case FedTrimmedAvg(beta=share) if share:
                needed = math.ceil(1 / share)
            case _:
                return
        keeps = getattr(inner, "num_nodes_to_select", 0)  # Multi-Krum averages so many.
        self.rule = replace(self.rule, robust_from=max(needed, keeps + 1))
        if updates < needed:
            text = f"{name} needs {needed} updates a round to set faulty ones aside, not {updates}"
            if isinstance(inner, Bulyan):  # The others go on, unprotected.
                raise FadeError(f"clients-per-round: {text}. Raise it, or assume fewer faulty.")
            log.warning("%s. Raise clients-per-round", text)

    @contextmanager
    def _calling(self, server_round: int) -> Iterator[None]:
        """Wrap a call of Flower's strategy: seed `random`, and hide its log of made-up nodes."""
        state = random.getstate()
        random.seed(draw_seed(self.random("flower", server_round)))
        try:
            with flowers_log_from(logging.WARNING):
                yield
        except FadeError:
            raise
        except Exception as error:
            raise FadeError(
                f"strategy: {self.settings.strategy} failed in round {server_round}: {error!r}"
            ) from None
        finally:
            random.setstate(state)

    def cohort(self, server_round: int) -> list[int]:
        cohort = super().cohort(server_round)
        self._check_enough(len(cohort))
        attributes.restore(self.inner, under(INNER, self.state))
        model = ArrayRecord({name: self.arrays[name] for name in self.names})
        # Flower's loop gives it the same config in each round, with whatever it has put there.
        self.config = ConfigRecord({key: t.item() for key, t in under(CONFIG, self.state).items()})
        with self._calling(server_round):
            grid = cast(Grid, _CohortGrid(cohort))
            messages = self.inner.configure_train(server_round, model, self.config, grid)
            self.asked = {m.metadata.dst_node_id - FIRST_NODE: m for m in messages}
        if not self.asked:
            raise FadeError(f"strategy: {self.settings.strategy} asked no client to train.")
        for message in self.asked.values():
            self._check_content(message.content)
        return sorted(self.asked)

    def _check_content(self, content: RecordDict) -> None:
        """Refuse a message that holds another model than the run's own, which clients are sent."""
        model = {name: self.arrays[name] for name in self.names}
        for key, record in content.items():
            if not isinstance(record, ConfigRecord) and dict(record) != model:
                raise FadeError(
                    f"strategy: {self.settings.strategy} sends {key!r}, which clients cannot "
                    "follow. They take only the model as it is, and a config."
                )

    def assign(self, server_round: int, client: int) -> Job:
        job = super().assign(server_round, client)
        for config in self.asked[client].content.config_records.values():
            job = following(config, job, self.settings)
        return job

    def combine(self, server_round: int, current: Tensors, updates: Updates) -> Tensors:
        singles, replies = [], []
        for job, report in self.outcome.done:
            sums = updates.groups[job.group]
            singles.append({name: sums[name].mean(current[name].dtype) for name in self.names})
            weight_key = getattr(self.inner, "weighted_by_key", "num-examples")
            metrics = MetricRecord({weight_key: report.samples, "train_loss": report.loss})
            arrays_key = getattr(self.inner, "arrayrecord_key", ARRAYS)
            content = RecordDict({arrays_key: ArrayRecord(encode(singles[-1])), "metrics": metrics})
            replies.append(Message(content, reply_to=self.asked[job.client]))
        with self._calling(server_round):
            arrays, _ = self.inner.aggregate_train(server_round, replies)
        if arrays is None:
            raise FadeError(
                f"strategy: {self.settings.strategy} gave no model from the {len(replies)} updates "
                f"of round {server_round}. It may need more clients-per-round."
            )
        self.state = {k: v for k, v in self.state.items() if not k.startswith((INNER, CONFIG))}
        self.state |= {INNER + k: v for k, v in attributes.changed(self.inner, self.fresh).items()}
        lasting = {k: v for k, v in self.config.items() if values.plain_name(k) in FOLLOWED}
        self.state |= {CONFIG + k: torch.tensor(v, dtype=torch.float64) for k, v in lasting.items()}
        changed = {name: tensor.to(current[name].dtype) for name, tensor in decode(arrays).items()}
        # A server's optimiser overshoots, which for a variance can mean below zero.
        for name in changed.keys() - self.trainable:
            seen = torch.stack([single[name] for single in singles])
            changed[name] = changed[name].clamp(seen.amin(dim=0), seen.amax(dim=0))
        return changed


@contextmanager
def flowers_log_from(level: int) -> Iterator[None]:
    flowers_log = logging.getLogger("flwr")
    before = flowers_log.level
    flowers_log.setLevel(level)
    try:
        yield
    finally:
        flowers_log.setLevel(before)
