"""The bundle that a run on a fleet sends, and the signatures that its devices ask for."""

import shlex
import tempfile
from collections.abc import Mapping
from pathlib import Path

from fade_flower.app.launch.app_folder import current_app, lay_out, pack_code
from fade_flower.errors import FadeError
from fade_flower.federation.internals.bundling import build_fab_from_files, collect_files
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.own_names import chosen_columns, outside_settings, own_settings
from fade_flower.fleet.bundles import Bundle
from fade_flower.fleet.folders import ServerFolder

NAMING = (
    "strategy",
    "model",
    "model-options",
    "objective",
    "attack",
    "optimizer",
    "split",
    "augment",
)


def _to_approve(settings: Settings) -> dict[str, str]:
    return outside_settings(settings.written()) | chosen_columns(settings.written())


def lay_out_for_fleet(target: Path, settings: Settings) -> None:
    lay_out(target, current_app(), **_to_approve(settings))
    pack_code(target, settings)


def digest_of_app(folder: Path) -> str:
    """Return the digest of what `flwr run` would send from this folder."""
    try:
        return Bundle.read(build_fab_from_files(collect_files(folder.resolve()))[0]).digest
    except ValueError as error:
        raise FadeError(f"Flower cannot bundle {folder}: {error}") from None


def digest_for(given: Mapping[str, object]) -> str:
    """Return the digest of what `fade run --fleet` would send.

    Only settings that need approval count in it.
    """
    named = {key: given[key] for key in NAMING if key in given} | chosen_columns(given)
    settings = Settings.read(named | {"dataset": "table"})  # Any task can read one.
    with tempfile.TemporaryDirectory(prefix="fade-") as scratch:
        lay_out_for_fleet(Path(scratch), settings)
        return digest_of_app(Path(scratch))


def check_signed(server: ServerFolder, settings: Settings) -> None:
    """Refuse an unsigned bundle, before the run waits for devices that would all refuse it."""
    written = settings.written()
    if server.signers and not server.signatures(digest := digest_for(written)).exists():
        named = own_settings(written) | _to_approve(settings)
        pairs = [word for key, name in named.items() if name for word in ("--set", f"{key}={name}")]
        fleet = server.path.parent if server.path.name == "server" else Path("FLEET")
        raise FadeError(
            f"The devices run only signed code, and this is not signed: its hash is {digest}.\n"
            "In the same app folder, on the machine that has the fleet's authority, run:\n"
            f"  {shlex.join(['fade', 'fleet', 'sign', str(fleet), *pairs])}"
        )
