"""Asking nodes to score the model, and checking what they answer."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from flwr.app import Array, ArrayRecord, Message, MessageType

from fade_flower.core.evaluation.accuracy import (
    NO_SCORES,
    Scores,
)
from fade_flower.core.evaluation.attackers import AttackChoice
from fade_flower.core.evaluation.sizing import (
    BATCH,
    block_size,
    bytes_per_image,
)
from fade_flower.core.models.architecture import SERVER_STATE, Tensors, names_of, released
from fade_flower.core.updates.sums import BadUpdate
from fade_flower.core.updates.traffic import cached_groups, matrices_of
from fade_flower.errors import FadeError
from fade_flower.federation.data.duplicates import Duplicates
from fade_flower.federation.data.limits import MAX_IMAGES
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.node.evaluate import held_out
from fade_flower.federation.personal import LAST_ROUNDS, last_round
from fade_flower.federation.progress import ProgressLines
from fade_flower.federation.server.exchange import exchange
from fade_flower.federation.server.protection import Folder, store_place
from fade_flower.federation.server.roster import Roster
from fade_flower.federation.wire.arrays import Flat, decode, flatten
from fade_flower.federation.wire.error_codes import was_killed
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

# A test is asked for in parts, to show its progress. Each part's messages carry the model again.
MOST_PARTS, LEAST_FLOPS_A_PART, USUAL_STEPS = 10, 2e10, 60


class ScoreRequests:
    """Sends a run's requests for scores. Each keeps to the budget of the device that gets it."""

    def __init__(self, experiment: Experiment, roster: Roster, folder: Folder) -> None:
        self.experiment, self.roster = experiment, roster
        self.store = store_place(folder) if experiment.settings.keeps_state else None
        self.image_bytes = bytes_per_image(experiment.costs)
        self._most_at_once: dict[int, int] = {}
        """A device whose test has overrun its limit gets this batch. Its budget for training
        stays."""
        self.duplicates: dict[int, Duplicates] = {}
        """What each client that has answered says of its data."""
        # Devices that hold the images do the work, whatever hardware the server has.
        where = experiment.device if experiment.data else torch.device("cpu")
        self.test_block = block_size(experiment.costs, where)

    def backbone(self, arrays: Mapping[str, Array]) -> Tensors:
        return decode({n: arrays[n] for n in names_of(self.experiment.architecture.layers)})

    def request(self, part: HeldOut, samples: int, attack: AttackChoice) -> EvalRequest:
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

    def send(self, requests: Mapping[int, EvalRequest], backbone: Tensors) -> dict[int, Message]:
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

    def ask_clients(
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
        request = self.request(part, samples, attack).model_copy(update={"by_class": by_class})
        rounds = decode(arrays).get(SERVER_STATE + LAST_ROUNDS)
        queues = {node: self._parts(node, own, request, rounds) for node, own in hosts.items()}
        backbone = self.backbone(arrays if settings.is_personal else released(arrays))
        scores, lines, held = NO_SCORES, ProgressLines(attack), dict[int, int]()
        complete = {client for node, own in hosts.items() if queues[node] for client in own}
        total = len(held_out(data, request)) if data else 0
        while asked := {node: queue.pop(0) for node, queue in queues.items() if queue}:
            replies = self.send(asked, backbone)
            for node, own in asked.items():
                try:
                    most = min(samples or MAX_IMAGES, own.stop) - own.first
                    reply = self.checked(replies.get(node), most)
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
                return self.ask_clients(arrays, part, in_all, attack, by_class=by_class)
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
        if not was_killed(reply) or request.batch == 1 or node not in self.roster.devices.values():
            return None
        self._most_at_once[node] = batch = request.batch // 2
        client = self.roster.nodes[node].partition_id
        log.warning("Client %d ran out of memory. It now tests %d at a time", client, batch)
        return {"batch": batch}

    def checked(self, message: Message | None, samples: int) -> EvalReply:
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
