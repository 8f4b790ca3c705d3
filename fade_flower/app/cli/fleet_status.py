"""`fade fleet status`."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from fade_flower.app.cli.terminal import grid, plain_console
from fade_flower.app.comparison.formats import one_line
from fade_flower.core.options.budgets import size_text
from fade_flower.federation.server.status import Connections, Device, Devices
from fade_flower.fleet import versions
from fade_flower.fleet.folders import ServerFolder
from fade_flower.fleet.publications import Published
from fade_flower.fleet.reports import SECONDS_FOR_READINGS, Report, Reports

TRAINING = ["client", "seen", "budget", "on", "round", "module", "seconds", "memory"]
HEALTH = ["client", "version", "model", "examples", "limit", "free disk", "temperature"]
# A device calls every five seconds.
SECONDS_OF_GRACE = 20
LATER_JOIN = "a later `fade join`"


def describe_devices(server: ServerFolder) -> list[dict[str, Any]]:
    connections, known = Connections.read(server.status), Devices.read(server.status).by_client
    reports, publication = Reports.read(server.status).by_client, Published(server).unchecked()

    def described(client: int, device: Device) -> dict[str, Any]:
        reported, report = reports.get(client, (None, None))
        times = {"last_seen": connections.last_seen.get(client), "error_time": device.error_time}
        until = device.held_back_until or 0
        times["held_back_until"] = until if until > datetime.now(UTC).timestamp() else None
        times["checked_in"] = reported
        stamps = {key: time and datetime.fromtimestamp(time, UTC) for key, time in times.items()}
        iso = {key: stamp and stamp.isoformat(timespec="seconds") for key, stamp in stamps.items()}
        said = report.model_dump() if report else dict.fromkeys(Report.model_fields)
        is_current = report.model == publication.model.name if report and publication else None
        return {
            "client": client,
            "connected": connections.is_connected(client),
            **device.model_dump(),
            **said,
            **iso,
            "model_is_current": is_current,
            "needs": _needs(report, _is_silent(connections, client, reported)),
        }

    return [described(client, known.get(client, Device())) for client in server.clients()]


def _is_silent(connections: Connections, client: int, reported: float | None) -> bool:
    """Tell whether it was connected for a while and did not check in, as old versions do not."""
    if client not in connections.since:
        return False
    due = max(connections.since[client], reported + SECONDS_FOR_READINGS if reported else 0)
    return connections.last_seen.get(client, 0) - due > SECONDS_OF_GRACE


def _needs(report: Report | None, is_silent: bool) -> list[str]:
    if is_silent:
        return [f"{LATER_JOIN} (it connects, but does not check in)"]
    if not report:
        return []
    return [LATER_JOIN] * (report.level < versions.LEVEL) + [*versions.unmet(report.packages)]


def show_devices(devices: list[dict[str, Any]], server: ServerFolder) -> None:
    console, publication = plain_console(), Published(server).unchecked()
    for header, cells in ((TRAINING, _training), (HEALTH, _health)):
        rows = (["" if cell is None else str(cell) for cell in cells(each)] for each in devices)
        console.print(grid(header, rows))
        console.print()
    offer = f"Model {publication.model.name}" if publication else "No model"
    console.print(f"This machine has version {versions.own_version()}. {offer} is published.")
    for device in devices:
        for note in _notes(device):
            console.print(f"Client {device['client']}{note}", soft_wrap=True)
    if any(device["needs"] for device in devices):
        console.print("To upgrade a device, install this version on it as you first did")
        console.print("(docs/installing-devices.md), and start `fade join` again.")


def _training(device: dict[str, Any]) -> list[object]:
    seen = device["last_seen"] and _local(device["last_seen"])[:-3]
    return [
        device["client"],
        "connected" if device["connected"] else seen or "never",
        _size(device["budget_bytes"]),
        {"cuda": "GPU", "cpu": "CPU"}.get(device["trains_on"]),
        device["round"],
        device["module"],
        device["seconds"] and f"{device['seconds']:.1f}",
        _size(device["peak_bytes"]),
    ]


def _health(device: dict[str, Any]) -> list[object]:
    if not device["checked_in"]:
        return [device["client"], "no report"]
    census = device["census"]
    return [
        device["client"],
        device["version"],
        device["model"] or "none",
        census and ("withheld" if census["examples"] is None else f"{census['examples']:,}"),
        _size(device["memory_limit_bytes"]),
        _size(device["free_disk_bytes"]),
        "not measured" if device["celsius"] is None else f"{device['celsius']:.0f} C",
    ]


def _notes(device: dict[str, Any]) -> Iterator[str]:
    """Yield sentences without their beginning, which names the client."""
    if device["needs"]:
        yield f" needs an upgrade that no bundle can carry: {one_line(', '.join(device['needs']))}."
    if device["refusal"]:
        yield f" refuses the published model: {one_line(device['refusal']).rstrip('.')}."
    elif device["model_is_current"] is False:
        yield " does not have the published model yet."
    census = device["census"] or {}
    kinds = {"unreadable": "unreadable", "other_class": "of a class that the run lacks"}
    if left := [f"{census[key]:,} {words}" for key, words in kinds.items() if census.get(key)]:
        yield f" leaves examples out: {', '.join(left)}."
    if device["has_idle_gpu"]:
        yield " has a GPU, but trains on its CPU. Run `fade doctor` there."
    if until := device["held_back_until"]:
        yield f" is held back by daily-writes until {_local(until)}."
    if device["error"]:
        yield f"'s last error, at {_local(device['error_time'])}: {device['error']}"


def _size(size: int | None) -> str | None:
    return None if size is None else size_text(size)


def _local(stamp: str) -> str:
    return f"{datetime.fromisoformat(stamp).astimezone():%Y-%m-%d %H:%M:%S}"
