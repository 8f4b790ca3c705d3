"""Scoring the model: on the server, or on the nodes if they hold the images or a part of it."""

import logging
import math
from dataclasses import replace

from flwr.app import ArrayRecord, Message, MessageType

from fade_flower.errors import FadeError
from fade_flower.evaluation.accuracy import BATCH, Score, evaluate, standard_attack
from fade_flower.evaluation.personal import last_round
from fade_flower.experiment import Experiment
from fade_flower.federation.dispatch import round_timeout
from fade_flower.federation.messages import (
    Exam,
    HeldOut,
    Marks,
    decode,
    pack,
    read_reply,
    store_place,
    tidy,
)
from fade_flower.federation.roster import Roster
from fade_flower.federation.sums import BadUpdate
from fade_flower.models.architecture import assemble, names_of, released
from fade_flower.partition.planner import plan_evaluation
from fade_flower.runs.folder import RunFolder
from fade_flower.training.update import ready_to_attack

log = logging.getLogger(__name__)


class Examiner:
    def __init__(self, experiment: Experiment, roster: Roster, folder: RunFolder) -> None:
        self.experiment, self.roster = experiment, roster
        self.store = store_place(experiment.settings, folder)

    def score(self, arrays: ArrayRecord, part: HeldOut) -> Score:
        experiment, settings = self.experiment, self.experiment.settings
        samples = settings.test_samples if part == "test" else settings.evaluate_samples
        if (data := experiment.data) is None or settings.is_personal:
            return self._ask_nodes(arrays, part, samples)
        images = (data.test if part == "test" else data.validation).sample(samples)
        model = assemble(experiment.architecture.layers, released(decode(arrays)))
        attack = standard_attack(settings.radius)
        return evaluate(
            ready_to_attack(model.to(experiment.device)), images, attack, experiment.device
        )

    def _ask_nodes(self, arrays: ArrayRecord, part: HeldOut, samples: int) -> Score:
        experiment, settings = self.experiment, self.experiment.settings
        hosts = self._hosts()
        sent = arrays if settings.is_personal else released(arrays)
        backbone = {name: sent[name] for name in names_of(experiment.architecture.layers)}
        if experiment.data is None:
            samples = math.ceil(samples / max(1, len(hosts)))
        checkpoint = decode(arrays)
        messages = []
        for node, clients in hosts.items():
            batch, lean = self._batch_for(node, clients)
            exam = Exam(
                settings=settings,
                spec=experiment.architecture.spec,
                part=part,
                samples=samples,
                batch=batch,
                lean=lean,
                clients={client: last_round(checkpoint, client) for client in clients},
                store=self.store,
            )
            messages.append(Message(pack(exam, arrays=backbone), node, MessageType.EVALUATE))
        replies = self.roster.grid.send_and_receive(messages, timeout=round_timeout(self.roster))
        by_node = {reply.metadata.src_node_id: reply for reply in replies}
        total, absent = Score(), settings.num_clients
        for node, clients in hosts.items():
            try:
                total += read_reply(by_node.get(node), Marks).score
                absent -= len(clients)
            except BadUpdate as error:
                who = f"client {clients[0]}" if len(clients) == 1 else f"{len(clients)} clients"
                log.warning("The %s set lacks %s: %s", part, who, tidy(str(error)))
        if part == "test" and not total.samples:
            raise FadeError("No device has tested the model. Resume the run to ask them again.")
        return replace(total, absent_clients=absent)

    def _hosts(self) -> dict[int, list[int]]:
        """The nodes to ask, and the clients of each."""
        self.roster.refresh()
        devices, simulated = self.roster.devices, self.roster.simulated
        rest = [client for client in self.roster.clients() if client not in devices]
        hosts = {node: [client] for client, node in sorted(devices.items())}
        return hosts | {
            n: rest[at :: len(simulated)] for at, n in enumerate(simulated[: len(rest)])
        }

    def _batch_for(self, node: int, clients: list[int]) -> tuple[int, bool]:
        if self.roster.nodes[node].simulated_nodes:
            return BATCH, False
        plan = self.experiment.plan_of(clients[0], self.roster.own_budget(clients[0]))
        return plan_evaluation(plan.budget_bytes, self.experiment.costs)
