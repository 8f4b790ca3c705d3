"""The one error that users are meant to read."""

import difflib
import re
from collections.abc import Iterable

from fade_flower.escapes import escaped

DIGITS = re.compile(r"^-\d|\d")


class FadeError(Exception):
    """This is raised for a problem that the user can mend.

    Its message says how, and is shown without a traceback.
    """

    def __str__(self) -> str:
        return escaped(super().__str__())


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a space and a sentence that names the choice which `word` misspells, or else ""."""
    digits = DIGITS.findall(word)  # resnet50 is no slip for resnet18, nor -1 for 1.
    known = {c.lower(): c for c in choices if not digits or DIGITS.findall(c) == digits}
    likeness = min(0.8, 0.99 - 1 / max(3, len(word)))  # A short word may have one wrong letter.
    found = difflib.get_close_matches(word.lower(), known, n=1, cutoff=likeness)
    return f" Did you mean {known[found[0]]!r}?" if found else ""


def unknown_choice(word: str, choices: Iterable[str]) -> str:
    known = list(choices)
    return f"{word!r} is unknown.{did_you_mean(word, known)} Choose from {', '.join(known)}"


def missing_extra(feature: str, extra: str) -> FadeError:
    return FadeError(
        f'{feature} needs an extra. In a clone of fade-flower, run: pip install ".[{extra}]". '
        f"For a wheel or a git URL, add [{extra}] to the name that you installed."
    )
