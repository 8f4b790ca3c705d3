"""The hook that allocates each round, runs the simulated clock, and writes down the energy."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from flwr.app import Message

from fade_flower.core.evaluation.accuracy import STEPS
from fade_flower.core.training.job import Job
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.server.roster import Roster
from fade_flower.federation.server.round_hook import Line, RoundHook
from fade_flower.methods.energy import model, sensors
from fade_flower.methods.energy.clock import Fate, Turn, simulate
from fade_flower.methods.energy.downloads import Downloads
from fade_flower.methods.energy.efforts import demand_of, efforts_of
from fade_flower.methods.energy.meter import Reading, measured, reading_in
from fade_flower.methods.energy.sharing import by_node, total
from fade_flower.methods.energy.totals import MODELLED, Account, Figure, Totals, entries_of

log = logging.getLogger(__name__)

LOSSES = {"late": "it missed round-deadline", "dropped": "it dropped out"}


class Accountant(RoundHook):
    def __init__(self, experiment: Experiment, roster: Roster) -> None:
        self.experiment, self.settings, self.roster = experiment, experiment.settings, roster
        self.totals, self.server = Totals(), experiment.fleet.server if experiment.fleet else None
        self.downloads = Downloads(experiment)
        self._heard: list[tuple[int, Reading | None]] = []
        self._nodes_sensors: set[str] = set()
        self._jobs: list[Job] = []
        self._devices: set[int] = set()
        self._efforts: dict[int, model.Effort] = {}
        self._turns: dict[int, Turn] = {}
        self._simulated_seconds: float | None = None

    def arrange(self, jobs: list[Job]) -> list[Job]:
        self._jobs, self._turns, self._simulated_seconds = jobs, {}, None
        self._devices = set(self.roster.devices)
        if not self.experiment.fleet:
            return jobs
        efforts = efforts_of(jobs, self.experiment, self.downloads)
        self._efforts = {job.client: effort for job, effort in zip(jobs, efforts, strict=True)}
        if self.settings.allocation != "none":
            jobs = [replace(job, steps=int(self._efforts[job.client].steps)) for job in jobs]
            self._advise()
        if self.roster.devices:
            return jobs
        number = jobs[0].server_round if jobs else 0
        self._simulated_seconds, self._turns = simulate(self._efforts, number, self.settings)
        lost = {c: LOSSES[turn.fate] for c, turn in self._turns.items() if turn.fate in LOSSES}
        for client, reason in lost.items():
            self._log("Round %d goes on without client %d: %s (simulated)", number, client, reason)
        return [job for job in jobs if job.client not in lost]

    def _advise(self) -> None:
        for client in sorted(self._efforts.keys() & self.roster.devices.keys()):
            effort = self._efforts[client]
            advice = [f"{effort.mhz:.0f} MHz"] if effort.mhz else []
            advice += [f"transmit at {effort.radio_watts:.2g} W"] if effort.radio_watts else []
            text = ", ".join(advice) or "none"
            self._log("  client %d  %d steps  advice: %s", client, effort.steps, text)

    def _log(self, text: str, *values: object) -> None:
        """Log a line about a client, unless the run is private: it would show who was sampled."""
        if not self.settings.is_private:
            log.info(text, *values)

    def hear(self, replies: Iterable[Message]) -> None:
        self._heard += [(reply.metadata.src_node_id, reading_in(reply)) for reply in replies]

    @contextmanager
    def training(self, line: Line) -> Iterator[None]:
        began, self._heard = time.monotonic(), []
        self.roster.caches.sent_bytes.clear()
        yield
        self._nodes_sensors = {reading.sensor for _, reading in self._heard if reading}
        frozen = {job.client: self._frozen_bytes(job) for job in self._jobs}
        held = {job.client: self.downloads.note(job) for job in self._jobs}
        if self.settings.is_private:  # All but the expected traffic would tell who was sampled.
            entry = _entry(line["bytes_down"], line["bytes_up"], {})
            line["energy"] = {"clients": [{"client": None} | entry], "simulated_seconds": None}
        else:
            line["bytes_down"] += sum(frozen[client] for client in line["clients"])
            clients = self._clients(line, time.monotonic() - began, frozen)
            clients = [entry | held[entry["client"]] for entry in clients]
            line["energy"] = {"clients": clients, "simulated_seconds": self._simulated_seconds}
            line["failed_clients"] = sorted({j.client for j in self._jobs} - set(line["clients"]))
        self._price(line)

    def _frozen_bytes(self, job: Job) -> int:
        if job.client in self._devices:
            return self.roster.caches.sent_bytes[job.client]
        return self.downloads.new_bytes(job)

    def _clients(
        self, line: Line, seconds: float, frozen: Mapping[int, int]
    ) -> list[dict[str, Any]]:
        steps = dict(zip(line["clients"], line["local_steps"], strict=True))
        demands = {j.client: demand_of(j, self.experiment, frozen[j.client]) for j in self._jobs}
        read = self._read({c: count * demands[c].step_flops for c, count in steps.items()})
        busy = dict(zip(line.get("devices", ()), line.get("device_seconds", ()), strict=True))
        clients = []
        for client, demand in demands.items():
            fate: Fate = "trained" if client in steps else "late"
            turn = self._turns.get(client) or Turn(fate, busy.get(client, 0), seconds)
            clients.append(self._client(client, demand, turn, steps.get(client), read.get(client)))
        return clients

    def _read(self, flops: Mapping[int, int]) -> dict[int, Figure]:
        """Return what sensors say of each client.

        Simulated ones share their nodes' by their FLOPs.
        """
        devices, figures = self.roster.devices, by_node(self._heard)
        read = {c: total(figures[node]) for c, node in devices.items() if node in figures}
        pool = total([f for node in self.roster.simulated for f in figures.get(node, ())])
        hosted = {client: count for client, count in flops.items() if client not in devices}
        if pool.joules and not self.experiment.fleet:  # A fleet asks what its devices would take.
            each = pool.joules / max(1, sum(hosted.values()))
            read |= {client: Figure(each * count, pool.source) for client, count in hosted.items()}
        return {client: figure for client, figure in read.items() if figure.joules}

    def _client(
        self, client: int, demand: model.Demand, turn: Turn, steps: int | None, read: Figure | None
    ) -> dict[str, Any]:
        is_simulated = client in self._turns
        has_sent = bool(steps) or (is_simulated and turn.fate == "late")
        entry: dict[str, Any] = {"client": client}
        parts = {}
        if (effort := self._efforts.get(client)) and (is_simulated or steps):
            entry |= {"kind": self.experiment.kind_of(client), "mhz": effort.mhz}
            entry |= {"radio_watts": effort.radio_watts}
            if not is_simulated:  # A real device is given advice, and is not known to take it.
                effort = model.Effort(effort.kind, demand, steps or 0)
            kind, busy = effort.kind, turn.computing_seconds
            computing = busy if is_simulated else effort.computing_seconds
            parts = {
                "computing": Figure.modelled(model.computing_watts(kind, effort.pace), computing),
                "idle": Figure.modelled(kind.idle_watts, max(0, turn.present_seconds - busy)),
                "radio": Figure(effort.radio_joules * has_sent, MODELLED),
            }
        parts |= {"computing": read} if read else {}
        return entry | _entry(demand.bytes_down, demand.bytes_up * has_sent, parts)

    @contextmanager
    def validating(self, line: Line) -> Iterator[None]:
        beside, began = self.settings.evaluate_beside, time.monotonic()
        before = len(self._heard)
        with measured(sensors.sensor_for(self.experiment.device)) as own:
            yield
        seconds, heard = time.monotonic() - began, [] if beside else self._heard[before:]
        # Beside a round, a sensor that nodes read too has given them these joules already.
        heard += [(0, r) for r in own if not (beside and r.sensor in self._nodes_sensors)]
        figure, simulated = total([f for each in by_node(heard).values() for f in each]), None
        is_simulated = line["energy"]["simulated_seconds"] is not None
        if is_simulated or not figure.joules:
            figure = Figure()
            is_elsewhere = self.settings.data_is_on_devices or self.settings.is_personal
            if self.server and "validation_robust_accuracy" in line and not is_elsewhere:
                flops = line.get("validation_samples", 0) * self.experiment.evaluation_flops(STEPS)
                simulated = model.computing_seconds(self.server, flops)
                figure = Figure.modelled(model.computing_watts(self.server), simulated)
        times = {"seconds": round(seconds, 3), "simulated_seconds": simulated, "beside": beside}
        line["energy"]["validation"] = times | figure.entries("validation")
        self._price(line)

    def _price(self, line: Line) -> None:
        line["energy"] |= Account(entries_of(line["energy"])).priced(self.settings)

    def add_up(self, lines: Sequence[Line]) -> Mapping[str, object]:
        for line in lines:
            self.totals.add(line)
            self.downloads.recall(line)
        return {"energy": self.totals.summary(self.settings)}


def _entry(bytes_down: int, bytes_up: int, known: Mapping[str, Figure]) -> dict[str, Any]:
    entry = {"bytes_down": bytes_down, "bytes_up": bytes_up}
    for part in ("computing", "idle", "radio"):
        entry |= known.get(part, Figure()).entries(part)
    network = Figure(model.network_joules(bytes_down, bytes_up), MODELLED)
    return entry | network.entries("communication")
