"""The commands for real devices: `fade fleet` on the server, `join` and `doctor` on a device."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fade_flower.cli.options import AsJson, Pairs
from fade_flower.errors import FadeError
from fade_flower.fleet import kit
from fade_flower.fleet.folders import MAX_DEVICES, DeviceFolder, ServerFolder, checked_budget
from fade_flower.launch.app_folder import merged
from fade_flower.launch.display import displayed
from fade_flower.settings import Settings, values
from fade_flower.settings.sources import read_pairs

app = typer.Typer(help="Make and keep the keys of real devices.", no_args_is_help=True)

Fleet = Annotated[Path, Argument(metavar="DIR", help="The fleet's folder, or its server's.")]
Names = Annotated[
    list[str],
    Option("--server", metavar="NAME", help="The server's name or IP address. May be repeated."),
]
DataDir = Annotated[Path | None, Option(help="The device's images. Default: as in device.toml.")]
StateDir = Annotated[Path | None, Option(help="Where it may write. Default: as in device.toml.")]
Budget = Annotated[str | None, Option(help="A size, or auto. Default: as in device.toml.")]
CacheSize = Annotated[
    str | None, Option(help="Disk for frozen weights: a size, or 0. Default: as in device.toml.")
]


@app.command()
def init(
    directory: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    names: Names,
    devices: Annotated[int, Option(min=1, max=MAX_DEVICES, help="How many.")],
    port: Annotated[int, Option(min=1, max=65_535, help="The port that devices call.")] = 8443,
) -> None:
    """Make a certificate authority, the server's folder, and a folder for each device."""
    kit.create(directory.expanduser().resolve(), names, port, devices)
    print(f"Made {directory}. Copy each device-N folder to its device, and there run:")
    print("  fade join device-N --data-dir IMAGES")
    print(f"On the server, which devices call at {ServerFolder.find(directory).address}:")
    print(f"  fade run --fleet {shlex.quote(str(directory))}")


@app.command()
def add(
    directory: Fleet,
    client: Annotated[int | None, Option(min=0, help="Its number. Default: a new one.")] = None,
) -> None:
    """Make a key and a folder for one more device. A running server lets it in."""
    print(f"Made {kit.add(directory, client)}. Copy it to the device.")


@app.command()
def revoke(directory: Fleet, client: Annotated[int, Argument(help="The device's number.")]) -> None:
    """Shut a device out, also from a running server."""
    kit.revoke(directory, client)
    print(f"Revoked client {client}. To give its number to another device: add --client {client}")


@app.command()
def certify(directory: Fleet, names: Names) -> None:
    """Sign a new certificate for the server, for other names."""
    kit.certify(directory, names)
    print("Signed. The server uses it from its next start.")


@app.command()
def serve(directory: Fleet) -> None:
    """Serve the devices without a run, for `fade doctor` or `flwr run`."""
    from fade_flower.launch import fleet_server

    fleet_server.check_server(server := ServerFolder.find(directory))
    with displayed() as display:
        fleet_server.serve(server, display)


def join(
    directory: Annotated[Path, Argument(metavar="DIR", help="This device's folder.")],
    data_dir: DataDir = None,
    state_dir: StateDir = None,
    memory_budget: Budget = None,
    cache_size: CacheSize = None,
) -> None:
    """On a device: take part in the server's runs, until stopped."""
    device = _device(directory, data_dir, state_dir, memory_budget, cache_size)

    from fade_flower.cli import joining

    joining.join(device)


def doctor(
    directory: Annotated[
        Path | None, Argument(metavar="[DIR]", help="A device's folder, to check that too.")
    ] = None,
    data_dir: DataDir = None,
    state_dir: StateDir = None,
    memory_budget: Budget = None,
    configs: Annotated[
        list[str] | None, Option("--config", help="The run whose step is timed.")
    ] = None,
    pairs: Pairs = None,
    profile: Annotated[
        Path | None, Option(metavar="FILE", help="Write this machine's speed and power to it.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check that this machine can train and, given a device's folder, reach its server."""
    from fade_flower.cli.doctor import Doctor

    if profile and profile.exists():
        raise FadeError(f"--profile: {profile} exists, and is never overwritten.")
    given = merged(*(configs or ()), read_pairs(pairs or ()))
    device = _device(directory, data_dir, state_dir, memory_budget) if directory else None
    try:
        budget = device.memory_budget if device else checked_budget(memory_budget or values.AUTO)
    except ValueError as error:
        raise FadeError(f"--memory-budget: {error}.") from None
    images = device.data if device else data_dir
    settings = Settings.read(({"dataset": "folder"} if images else {}) | given)
    findings = []
    for finding in Doctor(settings, device, images, budget, profile).findings():
        findings.append(finding)
        if not as_json:
            verdict = "ok" if finding.ok else "FAILED"
            print(f"{verdict:8}{finding.check:13}{finding.text}", flush=True)
    if as_json:
        print(json.dumps(list(map(asdict, findings)), indent=2))
    if failed := [finding.check for finding in findings if not finding.ok]:
        raise FadeError(f"These checks failed: {', '.join(failed)}.")


def _device(
    directory: Path,
    data_dir: Path | None,
    state_dir: Path | None,
    memory_budget: str | None,
    cache_size: str | None = None,
) -> DeviceFolder:
    places = {"data-dir": data_dir, "state-dir": state_dir}
    changes = {key: values.path(path) for key, path in places.items() if path}
    sizes = {"memory-budget": memory_budget, "cache-size": cache_size}
    return DeviceFolder.read(directory, changes | {k: size for k, size in sizes.items() if size})
