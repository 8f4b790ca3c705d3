"""Names of classes and clients, compared so that every machine agrees on their numbers."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from fade_flower.errors import FadeError
from fade_flower.federation.data.limits import MAX_CLASSES

UNSAFE = re.compile(r'[\\/:*?"<>|\x00-\x1f]')


def listed(names: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return separator.join(names[:most]) + rest


def file_name(name: str) -> str:
    """Return the name as a folder can bear it on any system."""
    plain = UNSAFE.sub("_", unicodedata.normalize("NFC", name).strip())
    return re.sub(r"^\.|\.$", "_", plain) or "_"


def key(name: str) -> str:
    """Return a key that ignores letter case, spacing, and how accents are stored."""
    return " ".join(file_name(name).casefold().split())


def natural(name: str) -> tuple[str, str]:
    """Return a key that sorts `img2` before `img10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(24), key(name)), key(name)


def agreed(names: Iterable[str]) -> tuple[str, ...]:
    """Return one spelling of each name, in the order that gives them their numbers."""
    spellings = {key(name): name for name in sorted(set(names), reverse=True)}
    return tuple(sorted(spellings.values(), key=natural))


def merges(siblings: Iterable[str], where: object) -> list[str]:
    """Return notes on names, side by side, that count as one class.

    Names that are single letters or hold symbols are refused.
    """
    first: dict[str, str] = {}
    notes = []
    for name in sorted(set(siblings)):
        other = first.setdefault(key(name), name)
        if other == name:
            continue
        if len(key(name)) == 1 or any(UNSAFE.search(each) for each in (name, other)):
            raise FadeError(
                f"data-dir: the classes {other!r} and {name!r} in {where} would count as one, as "
                "some systems cannot tell their folders apart. Rename one, or merge them."
            )
        notes.append(f"{other!r} and {name!r} in {where} are read as one class")
    return notes


def agreed_classes(names: Iterable[str], where: object) -> tuple[str, ...]:
    classes = agreed(names)
    if len(classes) > MAX_CLASSES:
        raise FadeError(f"{where} has {len(classes):,} classes, over the limit of {MAX_CLASSES:,}.")
    return classes
