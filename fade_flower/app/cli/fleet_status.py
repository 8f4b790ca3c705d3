"""`fade fleet status`."""

from datetime import UTC, datetime
from typing import Any

from fade_flower.app.cli.terminal import grid, plain_console
from fade_flower.core.options.budgets import size_text
from fade_flower.federation.server.status import Connections, Device, Devices
from fade_flower.fleet.folders import ServerFolder

HEADER = ["client", "seen", "budget", "trains on", "round", "module", "seconds", "memory"]


def describe_devices(server: ServerFolder) -> list[dict[str, Any]]:
    connections, known = Connections.read(server.status), Devices.read(server.status).by_client

    def described(client: int, device: Device) -> dict[str, Any]:
        seen = {"connected": connections.is_connected(client)}
        times = {"last_seen": connections.last_seen.get(client), "error_time": device.error_time}
        until = device.held_back_until or 0
        times["held_back_until"] = until if until > datetime.now(UTC).timestamp() else None
        stamps = {key: time and datetime.fromtimestamp(time, UTC) for key, time in times.items()}
        iso = {key: stamp and stamp.isoformat(timespec="seconds") for key, stamp in stamps.items()}
        return {"client": client, **seen, **device.model_dump(), **iso}

    return [described(client, known.get(client, Device())) for client in server.clients()]


def show_devices(devices: list[dict[str, Any]]) -> None:
    console = plain_console()
    console.print(grid(HEADER, map(_cells, devices)))
    for device in devices:
        who = f"Client {device['client']}"
        if device["has_idle_gpu"]:
            console.print(f"{who} has a GPU, but trains on its CPU. Run `fade doctor` there.")
        if until := device["held_back_until"]:
            console.print(f"{who} is held back by daily-writes until {_local(until)}.")
        if device["error"]:
            when = _local(device["error_time"])
            console.print(f"{who}'s last error, at {when}: {device['error']}", soft_wrap=True)


def _cells(device: dict[str, Any]) -> list[str]:
    seen = device["last_seen"] and _local(device["last_seen"])
    cells = [
        device["client"],
        "connected" if device["connected"] else seen or "never",
        device["budget_bytes"] and size_text(device["budget_bytes"]),
        {"cuda": "GPU", "cpu": "CPU"}.get(device["trains_on"]),
        device["round"],
        device["module"],
        device["seconds"] and f"{device['seconds']:.1f}",
        device["peak_bytes"] and size_text(device["peak_bytes"]),
    ]
    return ["" if cell is None else str(cell) for cell in cells]


def _local(stamp: str) -> str:
    return f"{datetime.fromisoformat(stamp).astimezone():%Y-%m-%d %H:%M:%S}"
