"""Keeping the names and texts of users and clients from giving commands to a terminal.

Errors, log records and the command's output each pass through `escaped` once, so the code that
words a message need not think of it.
"""

import logging
import re
from typing import Any, TextIO

# Control codes other than the tab and the line feed, and the marks that break or reorder a line.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escaped(text: str) -> str:
    """Return the text with each control code spelt out, as in `\\x1b`."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def escape_logs() -> None:
    """Escape this package's log records, and the values in Flower's, whoever handles them.

    A logger's filter would miss the records of the loggers below it.
    """
    make_record = logging.getLogRecordFactory()

    def make_escaped(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        package = str(record.name).partition(".")[0]
        if package == "fade_flower":
            record.msg, record.args = escaped(record.getMessage()), ()
        elif package == "flwr" and isinstance(values := record.args, tuple):
            record.args = tuple(escaped(v) if isinstance(v, str) else v for v in values)
        return record

    logging.setLogRecordFactory(make_escaped)


class EscapedStream:
    """This stands in for a text stream, and escapes what is printed to it."""

    def __init__(self, stream: TextIO) -> None:
        # Rich writes its own colours to the stream that it finds under this name.
        self.rich_proxied_file = stream

    def write(self, text: str) -> int:
        self.rich_proxied_file.write(escaped(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rich_proxied_file, name)
