"""Tables on a terminal, in which users' text stays text."""

from collections.abc import Iterable, Sequence

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from fade_flower.app.comparison.formats import one_line
from fade_flower.app.comparison.table import Best
from fade_flower.app.launch.console import PlainConsole


def plain_console() -> Console:
    console = PlainConsole()
    # A file or a pipe has no edge, so figures need not be folded to fit one.
    return console if console.is_terminal else PlainConsole(width=200)


def grid(header: Sequence[str], rows: Iterable[Sequence[str]]) -> rich.table.Table:
    grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for place, title in enumerate(header):
        is_text = place == 0 or title in ("", "notes", "module")
        grid.add_column(title, justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(one_line(cell), "bold" * isinstance(cell, Best)) for cell in row))
    return grid
