"""Refusing a device, as it joins, that lacks software which the run needs."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import cast

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fade_flower.app.serving.readiness import Package, ReadyRequest, layers_digest, software_digest
from fade_flower.core.updates.sums import BadUpdate
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.server.inbox import PendingReply
from fade_flower.federation.server.roster import Roster
from fade_flower.federation.settings import Settings
from fade_flower.federation.wire.messages import Header, NodeInfo, pack, read_reply

SECONDS_TO_ANSWER = 180


class CheckingRoster(Roster):
    """Gives a device with other packages than the server's no work until it has made the model."""

    def __init__(self, grid: Grid, settings: Settings, *, trains: bool = True) -> None:
        super().__init__(grid, settings, trains=trains)
        self._needs: tuple[Experiment, str] | None = None
        self._own_software = software_digest()
        self._ready: dict[int, str] = {}
        """The software with which each node has passed."""
        self._trying: dict[int, tuple[NodeInfo, PendingReply]] = {}

    def require_software(self, experiment: Experiment, attack: str = "") -> None:
        """Check the devices that are here, and from now on each that joins."""
        self._needs = experiment, attack
        self.refresh()
        first = set(self._trying)
        while first & self._trying.keys():
            self.wait()

    def refresh(self) -> None:
        super().refresh()
        for node in self.devices.values() if self._needs else ():
            if self.nodes[node].software not in ("", self._own_software, self._ready.get(node)):
                self._try(node)
        for node in [node for node, (_, pending) in self._trying.items() if pending.reply]:
            node_info, pending = self._trying.pop(node)
            try:
                read_reply(pending.reply, Header)
                self.nodes[node], self._ready[node] = node_info, node_info.software
            except BadUpdate as error:
                self._refuse(node, error)
                self.status.save()
        self.devices = {h.partition_id: n for n, h in self.nodes.items() if not h.simulated_nodes}

    def _try(self, node: int) -> None:
        assert self._needs is not None
        message = Message(pack(_request(*self._needs, self.trains)), node, MessageType.QUERY)
        [pending] = self.inbox.send([message], SECONDS_TO_ANSWER)
        self._trying[node] = self.nodes.pop(node), pending

    def _forget(self, node: int) -> None:
        super()._forget(node)
        self._trying.pop(node, None)


def _request(experiment: Experiment, attack: str, trains: bool) -> ReadyRequest:
    architecture = experiment.architecture
    libraries = ["torch", *architecture.device_libraries]
    return ReadyRequest(
        settings=experiment.settings,
        spec=architecture.spec,
        blueprint=architecture.portable_blueprint,
        layers=layers_digest(architecture),
        packages=dict(_packages(experiment, attack, trains)),
        versions={name: version(name).partition("+")[0] for name in libraries},
    )


def _packages(experiment: Experiment, attack: str, trains: bool) -> Iterator[tuple[Package, str]]:
    """Yield each optional package that jobs will import, and what for."""
    for name in experiment.architecture.device_libraries:
        yield cast(Package, name), f"model = {experiment.settings.model}"
    if trains and experiment.settings.is_encrypted:
        yield "tenseal", "encryption"
    if attack == "autoattack":
        yield "pyautoattack", "AutoAttack"
