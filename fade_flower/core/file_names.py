"""Names of files that are not UTF-8, such as those from an old archive or a Windows share."""

from pathlib import Path

from fade_flower.errors import FadeError


def legible(text: object) -> str:
    """With escapes for the bytes that are not UTF-8, so that it can be printed and sent."""
    return str(text).encode(errors="surrogateescape").decode(errors="backslashreplace")


def printable(text: object) -> str:
    """Also with escapes for what would break a line or a column, or command a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in legible(text))


def check_utf8(path: str | Path, what: str) -> None:
    """For a name that goes into settings, messages or a run's files, which are all UTF-8."""
    if legible(path) != str(path):
        raise FadeError(f"{what} {legible(path)} has a name that is not UTF-8. Rename it.")
