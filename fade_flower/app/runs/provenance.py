"""Which of the user's own code a run was made with, so that no other passes for it."""

import traceback
from collections.abc import Mapping
from pathlib import Path

from fade_flower.app.code_digests import IN_MEMORY, Digests, digests_of_file, digests_of_named
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.options.own_code import import_own
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.own_names import own_settings

Code = dict[str, Digests]
"""Each setting that names own code, and each edited app file, has its modules' digests."""

CODE = "own_code"
SERVER_APP, CLIENT_APP = "server_app.py", "client_app.py"
AS_SHIPPED = {SERVER_APP: "21c02b0e357b41ae6934", CLIENT_APP: "ee312c19809aa847ae02"}


def running_app() -> Path | None:
    """Return the folder of the ServerApp that has called us, wherever Flower has unpacked it."""
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None))
    return next((file.parent for file in files if file.name == SERVER_APP), None)


def code_of(settings: Settings, app: Path | None) -> Code:
    code = {}
    for setting, path in own_settings(settings.written()).items():
        import_own(setting, path, "function or class")  # It may put its helpers on the path.
        code[setting] = digests_of_named(path)
    for file in (app / SERVER_APP, app / CLIENT_APP) if app else ():
        code[file.name] = _edited(file) if file.is_file() else {}
    return {part: digests for part, digests in code.items() if digests}


def _edited(file: Path) -> Digests:
    digests = digests_of_file(file, "app")
    return {name: each for name, each in digests.items() if each != AS_SHIPPED[file.name]}


def recorded_code(folder: RunFolder, now: Code) -> Code:
    """Return the code that the run was trained with, or `now` if it has no record of that."""
    code: Code = folder.read_summary().get(CODE, now)
    # Format 2 has no record of what `__main__` held in memory.
    live = {part: {IN_MEMORY: each[IN_MEMORY]} for part, each in now.items() if IN_MEMORY in each}
    return code | {part: each | code.get(part, {}) for part, each in live.items()}


def changes(before: Code, now: Code, settings: Settings) -> list[str]:
    """Return a line for each part that differs."""
    named, lines = own_settings(settings.written()), []
    for part in sorted(before.keys() | now.keys()):
        if modules := changed_modules(before.get(part, {}), now.get(part, {})):
            lines.append(f"{part}: {named.get(part, 'the app')} has changed, in {modules}")
    return lines


def changed_modules(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    return ", ".join(sorted({module for module, _ in before.items() ^ now.items()}))


def check_same_code(folder: RunFolder, settings: Settings, code: Code) -> None:
    if lines := changes(recorded_code(folder, code), code, settings):
        raise FadeError(
            f"The run in {folder.path} was trained with other code:\n"
            + "".join(f"  {line}\n" for line in lines)
            + "Restore that code and work in its app folder, or begin a new run. "
            "The new one may have that run as its start-weights."
        )
