"""Living inside Flower's runtime: where a ServerApp finds its settings, and how it fails."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from flwr.app import Context
from flwr.serverapp import Grid

from fade_flower.app.runs.resuming import settle
from fade_flower.errors import FadeError
from fade_flower.federation.progress import log_to_stdout, logger
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.schema import edited

SECONDS_BETWEEN_POLLS = 0.01


def settings_of(grid: Grid, context: Context) -> Settings:
    """Return the settings of the run that Flower has started.

    Only what the user chose is held against a resumed run: overrides, and edited defaults.
    """
    return settle(edited(context.run_config) | grid.run.override_config)


def poll_often(grid: Grid) -> None:
    """Have a simulation's Grid look for replies more often than its ten times a second."""
    if type(grid).__name__ == "InMemoryGrid":  # Importing its class would take half a second.
        vars(grid)["pull_interval"] = SECONDS_BETWEEN_POLLS


def _drop_traceback(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(error := record.exc_info[1], FadeError):
        logger.error("%s", error)
        return False
    return True


@contextmanager
def plain_output() -> Iterator[None]:
    """Show our log. A FadeError still fails the run, but only its message is printed."""
    log_to_stdout()
    try:
        yield
    except FadeError:
        logging.getLogger("flwr").addFilter(_drop_traceback)
        raise
