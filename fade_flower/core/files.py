"""Writing files so that a kill leaves the old version or the new one, never half of either."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from fade_flower.errors import FadeError

DRAFT_SUFFIX, LOCK = ".draft", ".lock"
NORMS = "norms.safetensors"
OWNERS_RIGHTS, OTHERS_RIGHTS = 0o700, 0o077


class WriteFailed(FadeError, OSError):
    """This is raised for a full disk, a quota or a permission.

    The system's own error often names no file.
    """


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Raise WriteFailed, with a name, if writing this file or to this folder fails."""
    try:
        yield
    except WriteFailed:
        raise
    except OSError as error:
        name = error.filename2 or error.filename  # A copy names its target second.
        named = Path(name) if isinstance(name, str | Path) else path
        if not named.is_relative_to(path.parent) and not path.is_relative_to(named):
            raise  # Of a file that was being read.
        failure = WriteFailed(f"Cannot write {path}: {error.strerror or error}.")
        failure.errno = error.errno
        raise failure from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write; it takes the place of `path` once it is whole and on disk."""
    draft = path.with_name(f".{path.name}{DRAFT_SUFFIX}")
    with writing(path):
        try:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes, *, private: bool = False) -> None:
    with replacing(path) as draft:
        if private:
            draft.touch(0o600)
            make_private(draft)
        draft.write_bytes(content)


def open_private(path: Path) -> IO[bytes]:
    """Open a new file to write, in the place of any of this name. Only its owner can read it."""
    path.unlink(missing_ok=True)
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")


def make_private(path: Path) -> None:
    """Leave a file, or a folder and all in it, to its owner alone, unless it is so already."""
    with writing(path), suppress(FileNotFoundError):
        if (mode := path.stat().st_mode) & OTHERS_RIGHTS:
            path.chmod(mode & OWNERS_RIGHTS)
            for inner in path.iterdir() if path.is_dir() else ():
                if not inner.is_symlink():
                    make_private(inner)


def private_folder(path: Path) -> Path:
    """Return this folder, which then exists and is open only to its owner."""
    with writing(path):
        path.mkdir(OWNERS_RIGHTS, parents=True, exist_ok=True)
    make_private(path)
    return path


@contextmanager
def only_writer(folder: Path, *, rival: str, patience: float) -> Iterator[None]:
    """Lock the folder against other writers.

    The lock dies with its process, so a kill leaves none behind.
    """
    with writing(folder / LOCK):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / LOCK).acquire(timeout=patience)
        except Timeout:
            raise FadeError(f"Another {rival} is writing to {folder}. Stop it first.") from None
    with lock:
        yield


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FadeError(f"{folder} is not empty, and is never overwritten. Choose another name.")


def kept_round(folder: Path) -> int:
    """Return N for a run's `kept/round-N`, and 0 for any other folder."""
    match = re.fullmatch(r"kept/round-(\d{1,9})", "/".join(folder.resolve().parts[-2:]))
    return int(match[1]) if match else 0


def run_of(weights: Path) -> Path:
    """Return the folder that says where these weights came from, if they are a run's."""
    is_file = weights.name in ("model.safetensors", "checkpoint.safetensors")
    folder = weights.parent if is_file else weights
    return folder.resolve().parent.parent if kept_round(folder) else folder


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
