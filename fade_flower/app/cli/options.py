"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fade_flower.errors import FadeError, unknown_choice

Configs = Annotated[
    list[str] | None,
    Argument(metavar="[CONFIG]...", help="TOML files, or names from strategies/. Later ones win."),
]
Pairs = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting. May be repeated.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
RunDir = Annotated[Path, Argument(help="A run folder.")]


def chosen(flag: str, word: str, choices: tuple[str, ...]) -> str:
    if word.lower() not in choices:
        raise FadeError(f"{flag}: {unknown_choice(word, choices)}.")
    return word.lower()
