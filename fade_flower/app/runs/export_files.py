"""Putting an export in its place, so that it is whole or absent even after a kill."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fade_flower.core.files import DRAFT_SUFFIX, only_writer, write_whole, writing
from fade_flower.errors import FadeError

# Without this file, no library loads a folder.
LAST = "config.json"
DRAFT, NAMES, LONE = f".export{DRAFT_SUFFIX}", "names.json", "file"


def check_free(path: Path, *, is_folder: bool) -> None:
    if is_folder and path.is_dir():
        if {each.name for each in path.iterdir()} - {DRAFT, *_left_by_a_kill(path)}:
            raise FadeError(f"{path} is not empty, and is never overwritten. Choose another name.")
    elif os.path.lexists(path):
        raise FadeError(f"{path} exists, and is never overwritten. Choose another name.")


def write_export(path: Path, files: Mapping[str, bytes]) -> None:
    """Write a folder of these files, or the lone file that has the empty name.

    A failure leaves nothing. A kill may leave a hidden draft, which the next export removes.
    """
    is_folder, place = "" not in files, Path(os.path.realpath(path))
    stays = is_folder and place.is_dir() and not _can_be_replaced(place)
    draft = place / DRAFT if stays else place.with_name(f".{place.name}{DRAFT}")
    made = [each for each in place.parents if not os.path.lexists(each)]
    try:
        with only_writer(draft, rival="export", patience=0), writing(place):
            try:
                check_free(path, is_folder=is_folder)  # Converting can take minutes.
                _remove_left(place)
                new = _drafted(draft / "new", files)
                if stays:
                    _move_singly(new, place)
                else:
                    if place.is_dir():
                        shutil.copymode(place, new)
                    (new if is_folder else new / LONE).replace(place)
            finally:
                _remove_left(place)
                shutil.rmtree(draft, ignore_errors=True)
    except BaseException:
        for folder in made:
            with suppress(OSError):
                folder.rmdir()
        raise


def _can_be_replaced(folder: Path) -> bool:
    """Tell whether a rename can take its place. A shell that is in it would be left behind."""
    is_fixed = os.path.ismount(folder) or folder == Path.cwd()
    return not is_fixed and os.access(folder.parent, os.W_OK)


def _drafted(folder: Path, files: Mapping[str, bytes]) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, content in files.items():
        with (folder / (name or LONE)).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    return folder


def _move_singly(new: Path, folder: Path) -> None:
    names = sorted((each.name for each in new.iterdir()), key=LAST.__eq__)
    write_whole(record := folder / DRAFT / NAMES, json.dumps(names).encode())
    for name in names:
        (new / name).replace(folder / name)
    record.unlink()


def _left_by_a_kill(folder: Path) -> list[str]:
    """Return the names of the files that were being moved singly into this folder."""
    record = folder / DRAFT / NAMES
    names = json.loads(record.read_bytes()) if record.exists() else []
    return [each.name for each in folder.iterdir() if each.name in names] if names else []


def _remove_left(folder: Path) -> None:
    for name in _left_by_a_kill(folder):
        (folder / name).unlink()
