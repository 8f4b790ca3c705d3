"""A device's log, in which each line has its time."""

import logging
import sys
from datetime import datetime

from fade_flower.federation.progress import LineFormatter, logger


class _Timed(LineFormatter):
    def format(self, record: logging.LogRecord) -> str:
        self.tag = f"{datetime.fromtimestamp(record.created).astimezone():%Y-%m-%d %H:%M:%S%z} "
        return super().format(record)


def log_with_times() -> None:
    """Send this package's log to the standard output, and Python's warnings with it."""
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_Timed())
    logging.captureWarnings(True)
    for each in (logger, logging.getLogger("py.warnings")):
        each.handlers, each.propagate = [handler], False
    logger.setLevel(logging.INFO)
