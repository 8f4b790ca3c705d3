"""Listing an app's files for Flower's bundle, without entering the folders that stay out of it.

Flower resolves every file below the app, those of .venv too, and only then applies .gitignore.
It has no setting for this, so its function is replaced.
"""

import os
import sys
from pathlib import Path

ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def replace_flowers_listing() -> None:
    """Only in a process that builds bundles."""
    if build := sys.modules.get("flwr.cli.build"):
        vars(build)["collect_files"] = app_files


def app_files(root: Path) -> dict[str, Path]:
    """By their paths within it. As for Flower, links do not count."""
    from flwr.cli.utils import build_pathspec, load_gitignore_patterns

    patterns = [*load_gitignore_patterns(root / ".gitignore"), ".git/"]
    ignored = build_pathspec(patterns)

    def stays_out(folder: Path) -> bool:
        name = folder.relative_to(root).as_posix()
        has_exception = any(each.startswith("!") and f"{name}/" in each for each in patterns)
        is_ignored = ignored.match_file(f"{name}/any.py") and ignored.match_file(f"{name}/")
        is_environment = any(os.path.lexists(folder / mark) for mark in ENVIRONMENT_MARKS)
        return is_environment or (is_ignored and not has_exception)

    found: list[Path] = []
    for parent, folders, files in os.walk(root):
        folders[:] = [name for name in folders if not stays_out(Path(parent, name))]
        found += (Path(parent, name) for name in files)
    return {file.relative_to(root).as_posix(): file for file in found if not file.is_symlink()}
