"""Scoring the global model: on the server's held-out images, or else on the devices' own."""

import logging
import math
from dataclasses import replace

from flwr.app import ArrayRecord, Message, MessageType

from fade_flower.errors import FadeError
from fade_flower.evaluation.accuracy import Score, evaluate, standard_attack
from fade_flower.experiment import Experiment
from fade_flower.federation.dispatch import round_timeout
from fade_flower.federation.messages import Exam, HeldOut, Marks, decode, pack, read_reply, tidy
from fade_flower.federation.roster import Roster
from fade_flower.federation.sums import BadUpdate
from fade_flower.models.architecture import assemble, names_of
from fade_flower.partition.planner import plan_evaluation
from fade_flower.training.update import ready_to_attack

log = logging.getLogger(__name__)


class Examiner:
    def __init__(self, experiment: Experiment, roster: Roster) -> None:
        self.experiment, self.roster = experiment, roster

    def score(self, arrays: ArrayRecord, part: HeldOut) -> Score:
        experiment, settings = self.experiment, self.experiment.settings
        samples = settings.test_samples if part == "test" else settings.evaluate_samples
        if (data := experiment.data) is None:
            return self._ask_devices(arrays, part, samples)
        images = (data.test if part == "test" else data.validation).sample(samples)
        model = assemble(experiment.architecture.layers, decode(arrays)).to(experiment.device)
        attack = standard_attack(settings.radius)
        return evaluate(ready_to_attack(model), images, attack, experiment.device)

    def _ask_devices(self, arrays: ArrayRecord, part: HeldOut, samples: int) -> Score:
        self.roster.refresh()
        devices = self.roster.devices
        backbone = {name: arrays[name] for name in names_of(self.experiment.architecture.layers)}
        each = math.ceil(samples / max(1, len(devices)))
        messages = [
            Message(
                pack(self._exam(client, part, each), arrays=backbone), node, MessageType.EVALUATE
            )
            for client, node in devices.items()
        ]
        replies = self.roster.grid.send_and_receive(messages, timeout=round_timeout(self.roster))
        by_node = {reply.metadata.src_node_id: reply for reply in replies}
        total, absent = Score(), self.experiment.settings.num_clients
        for client, node in sorted(devices.items()):
            try:
                total += read_reply(by_node.get(node), Marks).score
                absent -= 1
            except BadUpdate as error:
                log.warning("The %s set lacks client %d: %s", part, client, tidy(str(error)))
        if part == "test" and not total.samples:
            raise FadeError("No device has tested the model. Resume the run to ask them again.")
        return replace(total, absent_clients=absent)

    def _exam(self, client: int, part: HeldOut, samples: int) -> Exam:
        experiment = self.experiment
        plan = experiment.plan_of(client, self.roster.own_budget(client))
        batch, lean = plan_evaluation(plan.budget_bytes, experiment.costs)
        spec = experiment.architecture.spec
        return Exam(
            settings=experiment.settings,
            spec=spec,
            part=part,
            samples=samples,
            batch=batch,
            lean=lean,
        )
