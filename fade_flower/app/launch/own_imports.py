"""The files of an app folder that its code imports, and that must therefore travel with it."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

# A clone holds these too, but a run uses them as they are installed.
INSTALLED = {"fade_flower", "fade_flower_assets"}


def with_imports(files: Iterable[Path], folder: Path) -> set[Path]:
    """Return these files, and all that they import from the folder, however indirectly.

    Packages come whole.
    """
    found, waiting, seen = set[Path](), list(files), set(INSTALLED)
    while waiting:
        found.add(file := waiting.pop())
        for name in set(_imported(file)) - seen:
            seen.add(name)
            waiting += sources_of(name, folder)
    return found


def sources_of(name: str, folder: Path) -> list[Path]:
    """Return the files of the top-level module or package of this name, if the folder has one."""
    return [
        file for file in (folder / f"{name}.py", *(folder / name).rglob("*.py")) if file.is_file()
    ]


def _imported(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # Python says so itself, if the file is ever imported.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
