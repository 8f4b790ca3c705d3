"""The console on which the command and a run's log write."""

from typing import IO, Any

from rich.console import Console
from rich.text import Text

from fade_flower.escapes import escaped


class PlainConsole(Console):
    """This console shows a string as it is, and obeys neither markup nor control codes in it."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, **options)

    @property  # type: ignore[misc]
    def file(self) -> IO[str]:
        """Return the stream itself. While a bar is shown, rich's stand-in lies over ours."""
        file = super().file
        return getattr(file, "rich_proxied_file", file)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escaped(text), **options)
