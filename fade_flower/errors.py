"""The one error that users are meant to read."""

import difflib
from collections.abc import Iterable


class FadeError(Exception):
    """A problem that the user can mend. Its message says how, and is shown without a traceback."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that is spelt most like `word`."""
    return difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0)[0]


def unknown_choice(word: str, choices: Iterable[str]) -> str:
    known = list(choices)
    guess = nearest(word, known)
    return f"{word!r} is unknown. Did you mean {guess!r}? Choose from {', '.join(known)}"


def missing_extra(feature: str, extra: str) -> FadeError:
    return FadeError(
        f'{feature} needs an extra. In a clone of fade-flower, run: pip install ".[{extra}]"'
    )
