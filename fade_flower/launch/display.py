"""Showing a run's log: with a bar on a terminal, as plain lines elsewhere."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from fade_flower.runs.progress import ROUND_LINE, VALIDATION, LineFormatter, logger


class Display(logging.Handler):
    def __init__(self, to_stderr: bool = False) -> None:
        super().__init__()
        self.setFormatter(LineFormatter())
        self.console = Console(
            stderr=to_stderr, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self.bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[details]}"),
            console=self.console,
            transient=True,
            disable=not self.console.is_terminal,
        )
        self.warned: set[str] = set()
        self.task = self.bar.add_task("starting", total=None, details="")

    def emit(self, record: logging.LogRecord) -> None:
        self.show(self.format(record))

    def show(self, line: str) -> None:
        if self.console.is_terminal and (match := ROUND_LINE.fullmatch(line)):
            done, total = int(match["done"]), int(match["total"])
            details, validated, _ = match["details"].partition(VALIDATION)
            label = "testing" if done == total else f"round {done}/{total}"
            self.bar.update(
                self.task, completed=done, total=total, description=label, details=details
            )
            if not validated:
                return
        # The launcher and the ServerApp read the same data, and so give the same warnings.
        if line not in self.warned:
            self.console.print(line)
        if line.startswith("Warning"):
            self.warned.add(line)


@contextmanager
def displayed(*, to_stderr: bool = False) -> Iterator[Display]:
    """Show this process's log for a while, and whatever else is passed to `show`."""
    display = Display(to_stderr)
    before = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [display], False
    logger.setLevel(logging.INFO)
    display.bar.start()
    try:
        yield display
    finally:
        if display.console.is_terminal:
            display.bar.stop()
        logger.handlers, level, logger.propagate = before
        logger.setLevel(level)
