"""The console on which the command and a run's log write."""

from typing import Any

from rich.console import Console
from rich.text import Text

from fade_flower.escapes import escaped


class PlainConsole(Console):
    """This console shows a string as it is, and obeys neither markup nor control codes in it."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escaped(text), **options)
