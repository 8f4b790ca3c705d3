"""Which of the user's own code a run was made with, so that no other passes for it."""

import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fade_flower.code_digests import Digests, digests_of_file, digests_of_named
from fade_flower.errors import FadeError
from fade_flower.own_code import import_own, own_settings
from fade_flower.runs.folder import RunFolder
from fade_flower.settings import Settings

Code = dict[str, Digests]
"""For each setting that names own code, and each edited app file: its modules' digests."""

CODE, UNRECORDED = "own_code", "rounds_of_unknown_code"
SERVER_APP, CLIENT_APP = "server_app.py", "client_app.py"
# The app files as each version shipped them. They are not the user's, so an upgrade costs no run.
SHIPPED = {
    "2d38124b65312bbd9b02",
    "3f6173ff9f91cf48e5ca",
    "c59fa5d099e5cc72c928",
    "409cb2fd2ec393e22c40",
    "5ffcc2338d2842a9de3e",
    "340ef3aa8112090f23f0",
}


def running_app() -> Path | None:
    """The folder of the ServerApp that has called us, wherever Flower has unpacked it."""
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None))
    return next((file.parent for file in files if file.name == SERVER_APP), None)


def code_of(settings: Settings, app: Path | None) -> Code:
    code = {}
    for setting, path in own_settings(settings.written()).items():
        import_own(setting, path, "function or class")  # It may put its helpers on the path.
        code[setting] = digests_of_named(path)
    for file in (app / SERVER_APP, app / CLIENT_APP) if app else ():
        digests = digests_of_file(file, "app") if file.is_file() else {}
        code[file.name] = {name: each for name, each in digests.items() if each not in SHIPPED}
    return {part: digests for part, digests in code.items() if digests}


def code_facts(folder: RunFolder, code: Code) -> dict[str, Any]:
    """For the summary of a run that begins, or goes on, with this code."""
    summary = folder.read_summary() if (done := folder.rounds_done()) else {}
    unknown = summary.get(UNRECORDED, 0) if CODE in summary else done
    return {CODE: code} | ({UNRECORDED: unknown} if unknown and code else {})


def is_of_unknown_code(folder: RunFolder, code: Code) -> bool:
    """The run has own code, and some of its rounds were trained before runs recorded that."""
    summary = folder.read_summary()
    return bool(code) and (CODE not in summary or UNRECORDED in summary)


def changes(before: Code, now: Code, settings: Settings) -> list[str]:
    """A line for each part that differs."""
    named, lines = own_settings(settings.written()), []
    for part in sorted(before.keys() | now.keys()):
        if modules := changed_modules(before.get(part, {}), now.get(part, {})):
            lines.append(f"{part}: {named.get(part, 'the app')} has changed, in {modules}")
    return lines


def changed_modules(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    return ", ".join(sorted({module for module, _ in before.items() ^ now.items()}))


def check_same_code(folder: RunFolder, settings: Settings, code: Code) -> None:
    if lines := changes(folder.read_summary().get(CODE, code), code, settings):
        raise FadeError(
            f"The run in {folder.path} was trained with other code:\n"
            + "".join(f"  {line}\n" for line in lines)
            + "Restore that code and work in its app folder, or begin a new run. "
            "The new one may have that run as its start-weights."
        )
