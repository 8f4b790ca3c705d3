"""Names of classes and clients, compared so that every machine agrees on their numbers."""

import re
import unicodedata
from collections.abc import Iterable

from fade_flower.errors import FadeError

MAX_CLASSES = 10_000


def file_name(name: str) -> str:
    """The name as a folder can bear it on any system."""
    plain = re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", unicodedata.normalize("NFC", name).strip())
    return re.sub(r"^\.|\.$", "_", plain) or "_"


def key(name: str) -> str:
    """Equal for names that differ only in letter case, or in how a system stores accents."""
    return file_name(name).casefold()


def natural(name: str) -> tuple[str, str]:
    """Sorts `img2` before `img10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(24), key(name)), key(name)


def agreed(names: Iterable[str]) -> tuple[str, ...]:
    """One spelling of each name, in the order that gives them their numbers."""
    spellings = {key(name): name for name in sorted(set(names), reverse=True)}
    return tuple(sorted(spellings.values(), key=natural))


def agreed_classes(names: Iterable[str], where: object) -> tuple[str, ...]:
    classes = agreed(names)
    if len(classes) > MAX_CLASSES:
        raise FadeError(f"{where} has {len(classes):,} classes, over the limit of {MAX_CLASSES:,}.")
    return classes
