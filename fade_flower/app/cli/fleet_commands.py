"""The commands of `fade fleet`, which run on the server or beside the fleet's authority."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fade_flower.app.cli.model_commands import Round
from fade_flower.app.cli.options import AsJson, Configs, Pairs, RunDir
from fade_flower.app.launch.app_folder import merged
from fade_flower.app.launch.display import displayed
from fade_flower.core.options.budgets import size_text
from fade_flower.core.options.sources import read_pairs
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.schema import FIELDS
from fade_flower.fleet import kit
from fade_flower.fleet.certificates import read_credentials
from fade_flower.fleet.folders import MAX_DEVICES, DeviceFolder, ServerFolder
from fade_flower.fleet.publications import Published

app = typer.Typer(
    help="Make and keep the keys of real devices, sign their code and models, and watch them.",
    no_args_is_help=True,
)

Fleet = Annotated[Path, Argument(metavar="DIR", help="The fleet's folder, or its server's.")]
Names = Annotated[
    list[str],
    Option("--server", metavar="NAME", help="The server's name or IP address. May be repeated."),
]
Key = Annotated[Path | None, Option(help="The signing key. Default: authority/signing.key.")]
App = Annotated[
    Path | None, Option("--app", metavar="FOLDER", help="The code that `flwr run FOLDER` sends.")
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
    key: Key = None,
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
def publish(
    directory: Fleet,
    run_dir: RunDir,
    server_round: Round = None,
    exports: Annotated[
        list[str] | None,
        Option(
            "--export",
            metavar="FORMAT",
            help="Also send an export: pt2, pt, onnx, safetensors or folder. May be repeated. "
            "Default: those of the model before, which `none` drops.",
        ),
    ] = None,
    key: Key = None,
) -> None:
    """Sign a run's model. Devices fetch it whenever the server is up."""
    signing_key = (published := Published(ServerFolder.find(directory))).signing_key(key)

    from fade_flower.app.launch import publishing
    from fade_flower.app.runs.kept_rounds import folder_at

    run = folder_at(run_dir, server_round)
    model = publishing.publish(run, published, signing_key, exports or ()).model
    files = ", ".join(sorted({name.partition("/")[0] for name in model.files}))
    print(f"Published model {model.name}, of {size_text(model.size)}: {files}")
    _say_how_it_travels(published)


@app.command()
def rollback(directory: Fleet, key: Key = None) -> None:
    """Send the devices back to the model before the published one, which they have kept."""
    published = Published(ServerFolder.find(directory))
    print(f"Went back to model {published.roll_back(published.signing_key(key)).model.name}.")
    _say_how_it_travels(published)


def _say_how_it_travels(published: Published) -> None:
    print("Devices follow while `fade run --fleet` or `fade fleet serve` runs.")
    print("If the server is another machine, copy it there:")
    print(f"  rsync -a --delete --delay-updates {shlex.quote(str(published.path))} SERVER:FOLDER/")


@app.command()
def status(directory: Fleet, as_json: AsJson = False) -> None:
    """List each device: whether it is connected, its last round, its model and its health."""
    from fade_flower.app.cli.fleet_status import describe_devices, show_devices

    devices = describe_devices(server := ServerFolder.find(directory))
    if as_json:
        print(json.dumps(devices, indent=2))
    else:
        show_devices(devices, server)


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
