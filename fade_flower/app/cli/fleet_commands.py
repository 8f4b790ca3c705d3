"""The commands for real devices: `fade fleet` on the server, `join` and `doctor` on a device."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fade_flower.app.cli.options import AsJson, Configs, Pairs
from fade_flower.app.launch.app_folder import merged
from fade_flower.app.launch.display import displayed
from fade_flower.core.options import values
from fade_flower.core.options.sources import read_pairs
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.schema import FIELDS
from fade_flower.fleet import kit
from fade_flower.fleet.certificates import read_credentials
from fade_flower.fleet.folders import MAX_DEVICES, DeviceFolder, ServerFolder, checked_budget

app = typer.Typer(
    help="Make and keep the keys of real devices, sign their code, and see how they fare.",
    no_args_is_help=True,
)

Fleet = Annotated[Path, Argument(metavar="DIR", help="The fleet's folder, or its server's.")]
Names = Annotated[
    list[str],
    Option("--server", metavar="NAME", help="The server's name or IP address. May be repeated."),
]
App = Annotated[
    Path | None, Option("--app", metavar="FOLDER", help="The code that `flwr run FOLDER` sends.")
]
DataDir = Annotated[Path | None, Option(help="The device's data. Default: as in device.toml.")]
StateDir = Annotated[Path | None, Option(help="Where it may write. Default: as in device.toml.")]
Budget = Annotated[str | None, Option(help="A size, or auto. Default: as in device.toml.")]
CacheSize = Annotated[
    str | None, Option(help="Disk for weights and jobs: a size, or 0. Default: as in device.toml.")
]
DailyWrites = Annotated[
    str | None,
    Option(help="The most written in 24 hours: a size, or unlimited. Default: as in device.toml."),
]


@app.command()
def init(
    directory: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    names: Names,
    devices: Annotated[int, Option(min=1, max=MAX_DEVICES, help="How many devices the fleet has.")],
    port: Annotated[int, Option(min=1, max=65_535, help="The port that devices call.")] = 8443,
) -> None:
    """Make a certificate authority, the server's folder, and a folder for each device."""
    kit.create(fleet := directory.expanduser().resolve(), names, port, devices)
    kit.sign(fleet, _digest((), (), None))
    print(f"Made {directory}, and signed the code as it is now.")
    print("Keep its folders authority and key-holder off the server.")
    print("Copy each device-N folder to its device, and there run:")
    print("  fade join device-N --data-dir IMAGES")
    print(f"On the server, which devices call at {ServerFolder.find(directory).address}:")
    print(f"  fade run --fleet {shlex.quote(str(directory))}")


@app.command()
def add(
    directory: Fleet,
    client: Annotated[
        int | None, Option(min=0, help="The device's number. Default: a new one.")
    ] = None,
) -> None:
    """Make a key and a folder for one more device. A running server lets it in."""
    device = DeviceFolder.read(kit.add(directory, client))
    print(f"Made {device.path}. Copy it to the device.")
    if not device.certificate.exists():
        print("The authority is not here, so it cannot be in a group that has a least-group.")
        print("Nor can it encrypt its updates.")
    if not device.signers:
        print("server.toml names no signers, so give its device.toml signers or bundles.")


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
def sign(
    directory: Fleet,
    configs: Configs = None,
    pairs: Pairs = None,
    key: Annotated[
        Path | None, Option(help="The signing key. Default: authority/signing.key.")
    ] = None,
    app_folder: App = None,
) -> None:
    """Approve the code that a run with these settings would send to the devices.

    That is this version of fade-flower, the app folder, and any model, objective, attack or column
    that the settings name. Other settings may change without a new signature.
    """
    server, digest = ServerFolder.find(directory), _digest(configs or (), pairs or (), app_folder)
    signer = kit.sign(directory, digest, key and key.expanduser())
    print(f"Signed {digest}.")
    print(f"If the server is another machine, copy {server.signatures(digest).parent} to it.")
    print("A device accepts it if its device.toml has this signer, as server.toml should too:")
    print(f'  signers = ["{signer}"]')


@app.command("hash")
def hash_code(configs: Configs = None, pairs: Pairs = None, app_folder: App = None) -> None:
    """Print the hash of the code that a run would send, for `bundles` in a device.toml."""
    print(_digest(configs or (), pairs or (), app_folder))


def _digest(configs: Sequence[str], pairs: Sequence[str], app_folder: Path | None) -> str:
    from fade_flower.app.launch import signing

    if app_folder and (configs or pairs):
        raise FadeError("--app: its settings are those in its pyproject.toml. Give no others.")
    if app_folder:
        return signing.digest_of_app(app_folder.expanduser())
    given = merged(*configs, read_pairs(pairs))
    for key in given.keys() - FIELDS.keys():
        Settings.read({key: given[key]})  # It names the setting that was meant.
    return signing.digest_for(given)


@app.command()
def status(directory: Fleet, as_json: AsJson = False) -> None:
    """List each device: whether it is connected, and how its last round went."""
    from fade_flower.app.cli.fleet_status import describe_devices, show_devices

    devices = describe_devices(ServerFolder.find(directory))
    if as_json:
        print(json.dumps(devices, indent=2))
    else:
        show_devices(devices)


@app.command()
def hold_key(
    directory: Annotated[Path, Argument(metavar="DIR", help="The fleet's folder key-holder.")],
) -> None:
    """Be the key holder of a run with encryption. The server starts this, as a rule by ssh."""
    from fade_flower.methods.privacy import key_holder

    credentials = read_credentials(directory.expanduser() / kit.KEY_HOLDER_KEY.name)
    key_holder.serve(key_holder.KeyHolder(credentials))


@app.command()
def serve(directory: Fleet) -> None:
    """Serve the devices without a run, for `fade doctor` or `flwr run`."""
    from fade_flower.app.launch import fleet_server

    fleet_server.check_server(server := ServerFolder.find(directory))
    with displayed() as display:
        fleet_server.serve(server, display)


def join(
    directory: Annotated[Path, Argument(metavar="DIR", help="This device's folder.")],
    data_dir: DataDir = None,
    state_dir: StateDir = None,
    memory_budget: Budget = None,
    cache_size: CacheSize = None,
    daily_writes: DailyWrites = None,
) -> None:
    """On a device: take part in the server's runs, until stopped."""
    from fade_flower.app.cli import joining

    sizes = memory_budget, cache_size, daily_writes
    joining.join(lambda: _device(directory, data_dir, state_dir, *sizes))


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
    from fade_flower.app.cli.doctor import Doctor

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
            verdict = "warning" if finding.warns else "ok" if finding.ok else "FAILED"
            print(f"{verdict:9}{finding.check:13}{finding.text}", flush=True)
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
    daily_writes: str | None = None,
) -> DeviceFolder:
    places = {"data-dir": data_dir, "state-dir": state_dir}
    changes = {key: values.path(path) for key, path in places.items() if path}
    sizes = {"memory-budget": memory_budget, "cache-size": cache_size, "daily-writes": daily_writes}
    return DeviceFolder.read(directory, changes | {k: size for k, size in sizes.items() if size})
