"""Scoring the model: on simulated nodes, on devices that hold the images, or on the server."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from flwr.app import Array, ArrayRecord, Message, MessageType

from fade_flower.core.data.samples import Samples
from fade_flower.core.evaluation.accuracy import (
    NO_SCORES,
    ByGroup,
    Score,
    Scores,
    added,
    attack_of,
    rows_of,
)
from fade_flower.core.evaluation.attackers import AttackChoice
from fade_flower.core.evaluation.causes import Cause, with_dependence
from fade_flower.core.evaluation.dependence import dependence
from fade_flower.core.evaluation.eval_set import EvalSet, in_test_order, one_model
from fade_flower.core.evaluation.sizing import (
    BATCH,
    block_size,
    bytes_per_image,
    fitting_batch,
    room_for_images,
)
from fade_flower.core.models.architecture import SERVER_STATE, Tensors, names_of, released
from fade_flower.core.training.prefix import frozen_model
from fade_flower.core.updates.sums import BadUpdate
from fade_flower.core.updates.traffic import cached_groups, matrices_of
from fade_flower.errors import FadeError
from fade_flower.federation.data.duplicates import Duplicates
from fade_flower.federation.data.limits import MAX_IMAGES
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.node.evaluate import held_out, model_under_test, score_batches
from fade_flower.federation.node.runtime import workers_on
from fade_flower.federation.personal import LAST_ROUNDS, last_round
from fade_flower.federation.progress import ProgressLines
from fade_flower.federation.server.exchange import exchange
from fade_flower.federation.server.protection import Folder, store_place
from fade_flower.federation.server.roster import Roster
from fade_flower.federation.wire.arrays import Flat, decode, flatten
from fade_flower.federation.wire.error_codes import ErrorCode
from fade_flower.federation.wire.frozen import Named
from fade_flower.federation.wire.messages import (
    EvalReply,
    EvalRequest,
    HeldOut,
    pack,
    read_reply,
    tidy,
)

log = logging.getLogger(__name__)

TEST = "cascade"
# A test is asked for in parts, to show its progress. Each part's messages carry the model again.
MOST_PARTS, LEAST_FLOPS_A_PART, USUAL_STEPS = 10, 2e12, 60


class Evaluator:
    def __init__(self, experiment: Experiment, roster: Roster, folder: Folder) -> None:
        self.experiment, self.roster = experiment, roster
        self.store = store_place(folder) if experiment.settings.keeps_state else None
        self.image_bytes = bytes_per_image(experiment.costs)
        self._most_at_once: dict[int, int] = {}
        self.duplicates: dict[int, Duplicates] = {}
        """What each client that has answered says of its data."""
        # Devices that hold the images do the work, whatever hardware the server has.
        where = experiment.device if experiment.data else torch.device("cpu")
        self.test_block = block_size(experiment.costs, where)

    def validation(self, arrays: ArrayRecord) -> dict[str, Any]:
        """Validate the model, and return the entries for the round's line of metrics."""
        if not (score := self._scores(arrays, "validation").total).samples:
            return {}
        return {
            "validation_clean_accuracy": score.clean / score.samples,
            "validation_robust_accuracy": score.robust / score.samples,
            "validation_samples": score.samples,
        }

    def test(self, arrays: ArrayRecord) -> dict[str, Any]:
        """Test the model, and return the entries for the summary."""
        settings, scores = self.experiment.settings, self._scores(arrays, "test")
        report = scores.total.report(attack_of(settings), TEST) | settings.task.wording(
            settings, TEST
        )
        if not (settings.is_private and settings.data_is_on_devices):  # It would tell their labels.
            classes = self.experiment.architecture.spec.classes
            report["by_class"] = rows_of(scores.by_class, "class", classes)
        if samples := settings.task.strong_samples(settings):
            report["strong_attack"] = self._under_strong_attack(arrays, samples)
        return with_dependence(report, self.dependence(arrays))

    def _under_strong_attack(self, arrays: ArrayRecord, samples: int) -> dict[str, Any]:
        settings, data = self.experiment.settings, self.experiment.data
        attack = AttackChoice(settings.task.strong_attack, settings.radius)
        if data is None or settings.is_personal:
            score = self.ask_nodes(arrays, "test", samples, attack).total
        else:
            images = in_test_order(data.test.sample(samples), self.test_block)
            backbone = self._backbone(released(arrays))
            score = self._score_alone(backbone, images, attack, self.test_block)
        report = score.report(attack_of(settings), attack.name)
        return report | settings.task.wording(settings, attack.name)

    def dependence(self, arrays: ArrayRecord, stop: int | None = None) -> list[Cause]:
        """Return why an output of the layers up to `stop` depends on more than its own input."""
        if not self.experiment.settings.task.checks_model:
            return []
        layers = self.experiment.architecture.layers[:stop]
        data, shape = self.experiment.data, self.experiment.architecture.spec.shape
        tensors = self._backbone(released(arrays))
        model = frozen_model(layers, tensors, torch.device("cpu"), sliced=False)
        return dependence(model, shape, data.test if data else None)

    def _scores(self, arrays: ArrayRecord, part: HeldOut) -> Scores:
        experiment, settings = self.experiment, self.experiment.settings
        samples = settings.test_samples if part == "test" else settings.evaluate_samples
        attack = AttackChoice(TEST if part == "test" else "pgd", settings.radius)
        if (data := experiment.data) is None or settings.is_personal:
            return self.ask_nodes(arrays, part, samples, attack)
        request, backbone = self._request(part, samples, attack), self._backbone(released(arrays))
        images = held_out(data, request)
        if part == "validation" and settings.evaluate_beside:
            return Scores(self._score_alone(backbone, images, attack), {}, {})
        starts, scores = range(0, len(images), request.block), NO_SCORES
        at_once = max(len(self.roster.simulated), workers_on(experiment.device, settings)[0])
        parts = 2 * MOST_PARTS if part == "test" else 1
        count = at_once * max(1, math.ceil(len(starts) / at_once / parts))
        lines = ProgressLines(attack)
        for first in range(0, len(starts), count):
            by_class = self._share_out(backbone, images, request, starts[first : first + count])
            scores = scores.plus(Scores(sum(by_class.values(), Score()), by_class, {}))
            lines.log(scores.total, len(images))
        return scores

    def _score_alone(
        self, backbone: Tensors, images: Samples, attack: AttackChoice, block: int = 0
    ) -> Score:
        """Score the model on this thread, while the nodes and their workers may be at the next
        round.
        """
        experiment, device = self.experiment, self.experiment.device
        tested = model_under_test(experiment.architecture, backbone, device)
        batch = fitting_batch(self.image_bytes, device)
        attacker = experiment.settings.task.attacker(
            attack, experiment.settings, len(experiment.architecture.spec.classes)
        )
        eval_set = EvalSet(one_model(tested), images, device, batch, block or max(1, len(images)))
        score, lines = Score(), ProgressLines(attack)
        for _, verdicts in eval_set.blocks(attacker):
            lines.log(score := score + Score.of(verdicts), len(images))
        return score

    def _backbone(self, arrays: Mapping[str, Array]) -> Tensors:
        return decode({n: arrays[n] for n in names_of(self.experiment.architecture.layers)})

    def _request(self, part: HeldOut, samples: int, attack: AttackChoice) -> EvalRequest:
        settings, spec = self.experiment.settings, self.experiment.architecture.spec
        return EvalRequest(
            settings=settings,
            spec=spec,
            blueprint=self.experiment.architecture.blueprint,
            part=part,
            samples=samples,
            attack=attack,
            block=attack.block(self.test_block) if part == "test" else BATCH,
            batch=BATCH,
            image_bytes=self.image_bytes,
            store=self.store,
        )

    def _send(self, requests: Mapping[int, EvalRequest], backbone: Tensors) -> dict[int, Message]:
        if not requests:
            return {}
        architecture = self.experiment.architecture

        @cache
        def arrays(planned: int) -> tuple[Named, Flat]:
            """Return the model's arrays for a node.

            `planned` is the memory of a device that reads them from its disk, and otherwise 0.
            """
            groups = cached_groups(
                architecture.layers, matrices_of(architecture.layers if planned else ())
            )
            rest = backbone.keys() - set().union(*groups.values())
            flat = flatten({name: tensor for name, tensor in backbone.items() if name in rest})
            return self.roster.frozen.of(groups, backbone, planned), flat

        messages = []
        for node, request in requests.items():
            if node not in self.roster.simulated:
                request = request.model_copy(update={"blueprint": architecture.portable_blueprint})
            plan, costs = request.memory_plan, self.experiment.costs
            frozen, flat = arrays(
                costs.evaluation_memory(request.batch, plan) if plan.stores else 0
            )
            messages.append(Message(pack(request, frozen, arrays=flat), node, MessageType.EVALUATE))
        is_final = any(request.part == "test" for request in requests.values())
        replies = exchange(self.roster, messages, None if is_final else Message.has_content)
        return {reply.metadata.src_node_id: reply for reply in replies}

    def _share_out(
        self, backbone: Tensors, images: Samples, request: EvalRequest, starts: range
    ) -> ByGroup:
        """Score the images on the simulated nodes, which take the blocks in turn.

        The server scores those that none has.
        """
        most = min(len(starts), room_for_images(self.image_bytes, self.experiment.device))
        nodes = self.roster.simulated[:most] if len(starts) > 1 else []
        shares = {node: list(starts[at :: len(nodes)]) for at, node in enumerate(nodes)}
        shared = request.model_copy(update={"nodes_at_once": len(nodes)})
        requests = {node: shared.model_copy(update={"starts": own}) for node, own in shares.items()}
        replies, parts, left = self._send(requests, backbone), [], set(starts)
        for node, share in shares.items():
            with suppress(BadUpdate):
                by_class = self._checked(replies.get(node), len(images)).by_class
                scored = sum(score.samples for score in by_class.values())
                if scored == sum(min(request.block, len(images) - start) for start in share):
                    parts.append(by_class)
                    left.difference_update(share)
        if left:
            rest = request.model_copy(update={"starts": sorted(left)})
            parts.append(score_batches(rest, self.experiment.architecture, backbone, images))
        return added(parts)

    def ask_nodes(
        self,
        arrays: ArrayRecord,
        part: HeldOut,
        samples: int,
        attack: AttackChoice,
        *,
        by_class: bool = False,
    ) -> Scores:
        """Have each client score the model on its own images."""
        settings, data, hosts = self.experiment.settings, self.experiment.data, self._hosts(part)
        in_all = samples
        if data is None:
            samples = math.ceil(samples / max(1, len(hosts)))
        request = self._request(part, samples, attack).model_copy(update={"by_class": by_class})
        rounds = decode(arrays).get(SERVER_STATE + LAST_ROUNDS)
        queues = {node: self._parts(node, own, request, rounds) for node, own in hosts.items()}
        backbone = self._backbone(arrays if settings.is_personal else released(arrays))
        scores, lines, held = NO_SCORES, ProgressLines(attack), dict[int, int]()
        complete = {client for node, own in hosts.items() if queues[node] for client in own}
        total = len(held_out(data, request)) if data else 0
        while asked := {node: queue.pop(0) for node, queue in queues.items() if queue}:
            replies = self._send(asked, backbone)
            for node, own in asked.items():
                try:
                    most = min(samples or MAX_IMAGES, own.stop) - own.first
                    reply = self._checked(replies.get(node), most)
                except BadUpdate as error:
                    if smaller := self._after_overrun(node, own, replies.get(node)):
                        queues[node] = [r.model_copy(update=smaller) for r in (own, *queues[node])]
                        continue
                    self._note_absence(part, node, hosts[node], tidy(str(error)))
                    queues[node], held[node] = [], 0
                    complete.difference_update(hosts[node])
                    continue
                if not own.first and reply.score.samples == own.stop:
                    queues[node] = _later_parts(own, min(reply.held, samples or MAX_IMAGES))
                held.setdefault(node, reply.held)
                self.duplicates[hosts[node][0]] = reply.duplicates
                by_client = {next(iter(own.clients)): reply.score}
                scores = scores.plus(Scores(reply.score, reply.by_class, by_client))
            lines.log(scores.total, total if data else sum(held.values()))
        if part == "test" and not scores.total.samples:
            if self.roster.await_any_held_back():
                return self.ask_nodes(arrays, part, in_all, attack, by_class=by_class)
            advice = "The warnings say why" if by_class else "Resume the run to ask them again"
            raise FadeError(f"No device has tested the model. {advice}.")
        absent = settings.num_clients - len(settings.withdrawn_clients) - len(complete)
        return scores._replace(total=replace(scores.total, absent_clients=max(0, absent)))

    def _parts(
        self, node: int, clients: list[int], request: EvalRequest, rounds: torch.Tensor | None
    ) -> list[EvalRequest]:
        """Return a node's first requests. A device's reply then says if more must follow."""
        try:
            changes = self._batch_for(node, clients)
        except FadeError as error:  # Its budget was lowered after it was admitted.
            log.warning("The %s set lacks client %d: %s", request.part, clients[0], error)
            return []
        count = min(MOST_PARTS, len(clients)) if request.part == "test" else 1
        if request.part == "test" and node not in self.roster.simulated:
            flops = request.block * self.experiment.costs.evaluation_flops(USUAL_STEPS)
            changes["stop"] = request.block * math.ceil(LEAST_FLOPS_A_PART / flops)
        groups = ({c: last_round(rounds, c) for c in clients[at::count]} for at in range(count))
        return [request.model_copy(update=changes | {"clients": group}) for group in groups]

    def _after_overrun(
        self, node: int, request: EvalRequest, reply: Message | None
    ) -> dict[str, Any] | None:
        """Return a smaller batch for a device whose job has been stopped, if there is one."""
        is_stopped = (
            reply and reply.has_error() and reply.error.code == ErrorCode.CLIENT_APP_CRASHED
        )
        if not is_stopped or request.batch == 1 or node not in self.roster.devices.values():
            return None
        self._most_at_once[node] = batch = request.batch // 2
        client = self.roster.nodes[node].partition_id
        log.warning("Client %d ran out of memory. It now tests %d at a time", client, batch)
        return {"batch": batch}

    def _checked(self, message: Message | None, samples: int) -> EvalReply:
        reply = read_reply(message, EvalReply)
        if (scored := reply.score.samples) > samples:
            raise BadUpdate(f"it scored {scored:,} samples, not {samples:,}")
        if max(reply.by_class, default=0) >= len(self.experiment.architecture.spec.classes):
            raise BadUpdate("it scored a class that the model does not have")
        return reply

    def _note_absence(self, part: HeldOut, node: int, clients: list[int], reason: str) -> None:
        who = f"client {clients[0]}" if len(clients) == 1 else f"{len(clients)} clients"
        log.warning("The %s set lacks %s: %s", part, who, reason)
        if node not in self.roster.simulated:
            self.roster.status.note(clients[0], error=reason)
            self.roster.status.save()

    def _hosts(self, part: HeldOut) -> dict[int, list[int]]:
        """Return the nodes to ask, and the clients of each.

        Only the test waits for a busy device.
        """
        self.roster.refresh()
        gone, simulated = self.experiment.settings.withdrawn_clients, self.roster.simulated
        devices = {client: n for client, n in self.roster.devices.items() if client not in gone}
        rest = [c for c in self.roster.clients() if c not in devices and c not in gone]
        busy = self.roster.inbox.busy() if part == "validation" else ()
        hosts = {node: [client] for client, node in sorted(devices.items()) if node not in busy}
        return hosts | {
            n: rest[at :: len(simulated)] for at, n in enumerate(simulated[: len(rest)])
        }

    def _batch_for(self, node: int, clients: list[int]) -> dict[str, Any]:
        """Return what a request says of its batch. A device's is within its budget."""
        if self.roster.nodes[node].simulated_nodes:
            return {"nodes_at_once": len(self.roster.simulated)}
        costs = self.experiment.costs
        plan = self.experiment.plan_of(clients[0], *self.roster.means(clients[0]))
        batch, memory_plan = plan.evaluation(costs)
        batch = min(batch, self._most_at_once.get(node, batch))
        return {
            "batch": batch,
            "memory_plan": memory_plan,
            "limit": plan.limit,
            "image_bytes": bytes_per_image(costs, batch, memory_plan),
        }


def _later_parts(first: EvalRequest, held: int) -> list[EvalRequest]:
    """Return the requests for a device's other images: few, however many it claims to hold."""
    size = first.stop * max(1, math.ceil(held / first.stop / MOST_PARTS))
    starts = range(first.stop, held, size)
    return [first.model_copy(update={"first": at, "stop": at + size}) for at in starts]
