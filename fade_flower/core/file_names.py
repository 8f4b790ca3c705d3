"""Names of files that are not UTF-8, such as those from an old archive or a Windows share."""

from pathlib import Path

from fade_flower.errors import FadeError


def legible(text: object) -> str:
    """Return the text with escapes for bytes that are not UTF-8, so that it can be printed and
    sent.
    """
    return str(text).encode(errors="surrogateescape").decode(errors="backslashreplace")


def printable(text: object) -> str:
    """Return `legible` text, with escapes for what would break a line or command a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in legible(text))


def check_utf8(path: str | Path, what: str) -> None:
    """Refuse a name that is not UTF-8, as settings, messages and a run's files all are."""
    if legible(path) != str(path):
        raise FadeError(f"{what} {legible(path)} has a name that is not UTF-8. Rename it.")
