"""Showing a run's log: with a bar on a terminal, as plain lines elsewhere."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TextColumn

from fade_flower.app.launch.console import PlainConsole
from fade_flower.federation.progress import ROUND_LINE, TEST_LINE, VALIDATION, LineFormatter, logger

SECONDS_BETWEEN_PLAIN_LINES = 15


class Display(logging.Handler):
    def __init__(self, to_stderr: bool = False) -> None:
        super().__init__()
        self.setFormatter(LineFormatter())
        self.console = PlainConsole(stderr=to_stderr, soft_wrap=True)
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
        self.tested: re.Match[str] | None = None
        """The latest line of the first test. Any later one is a check, or at another radius."""
        self.printed = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        self.show(self.format(record))

    def show(self, line: str) -> None:
        if match := TEST_LINE.fullmatch(line):
            if not (self.tested and self.tested["done"] == self.tested["total"]):
                self.tested = match
            done, total = int(match["done"]), int(match["total"])
            label, details = f"tested {done}/{total}", match["details"]
            self.bar.update(
                self.task, completed=done, total=total, description=label, details=details
            )
            is_due = time.monotonic() - self.printed >= SECONDS_BETWEEN_PLAIN_LINES
            if self.console.is_terminal or not is_due:
                return
        elif self.console.is_terminal and (match := ROUND_LINE.fullmatch(line)):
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
            self.printed = time.monotonic()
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
    except KeyboardInterrupt:
        if last := display.tested:
            display.show(
                f"The test so far, on {last['done']} of {last['total']}: {last['figures']}"
            )
        raise
    finally:
        if display.console.is_terminal:
            display.bar.stop()
        logger.handlers, level, logger.propagate = before
        logger.setLevel(level)
