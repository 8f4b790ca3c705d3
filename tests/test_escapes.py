"""A name with a terminal's control codes is shown with those spelt out, wherever it is shown."""

import io
import logging
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from fade_flower import FadeError
from fade_flower.app.cli.terminal import grid, plain_console
from fade_flower.app.launch.display import displayed
from fade_flower.escapes import EscapedStream, escaped

NAME = "a\x1b[2J\x1b]0;b\x07\x9b1m\r\u202ec"
SHOWN = r"a\x1b[2J\x1b]0;b\x07\x9b1m\r\u202ec"


def test_only_control_codes_are_escaped_and_only_once():
    assert escaped(NAME) == escaped(SHOWN) == SHOWN
    ordinary = "Köln\t猫 👩\u200d👧 می\u200cروم\u00a0C:\\photos\nnext line"
    assert escaped(ordinary) == ordinary


def test_an_error_is_escaped():
    assert str(FadeError(f"no file {NAME}\n  here")) == f"no file {SHOWN}\n  here"


@pytest.mark.parametrize(
    ("name", "shown"), [("fade_flower.app.data.own", SHOWN), ("flwr", SHOWN), ("users_own", NAME)]
)
def test_any_handler_gets_our_records_and_flower_s_escaped(name, shown, caplog, monkeypatch):
    monkeypatch.setattr(logger := logging.getLogger(name), "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    logger.error("%d%% of %s", 5, NAME)
    assert caplog.messages == [f"5% of {shown}"]


def test_consoles_escape_lines_and_headers(capsys):
    with displayed() as display:
        display.show(NAME)
    plain_console().print(NAME, grid([NAME], [["cell"]]))
    assert capsys.readouterr().out.count(SHOWN) == 3


def test_a_bar_keeps_its_own_control_codes(monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with redirect_stdout(EscapedStream(terminal := io.StringIO())), displayed() as display:
        display.bar.refresh()
        display.show(NAME)
    assert "\x1b[2K" in terminal.getvalue()  # It erases the bar's line.
    assert "\\x1b" not in terminal.getvalue().replace(SHOWN, "")
    assert SHOWN in terminal.getvalue()


def test_the_command_escapes_what_it_prints(fade):
    assert f"Made {SHOWN}." in fade("new", NAME)[1]


def test_the_command_escapes_its_errors(fade, monkeypatch):
    Path(NAME).touch()
    assert SHOWN in fade("new", f"{NAME}/app")[0]
    messages = []
    monkeypatch.setattr("typer.rich_utils.rich_format_error", lambda e: messages.append(e.message))
    fade("report", "run", NAME)
    assert SHOWN in messages[0]
