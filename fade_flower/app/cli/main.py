"""The `fade` command. Each verb imports what it needs, so that `--help` and errors are quick."""

import atexit
import gc
import io
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Annotated, Any

import click
import typer
from typer.core import TyperGroup

from fade_flower.app.cli import device_commands as devices
from fade_flower.app.cli import fleet_commands as fleet
from fade_flower.app.cli import model_commands as models
from fade_flower.app.cli import training_commands as training
from fade_flower.errors import FadeError
from fade_flower.escapes import EscapedStream, escaped
from fade_flower.fleet.versions import own_version

ON_DEVICES = "Run on real devices"
JOBS: dict[str, list[Callable[..., None]]] = {
    "Train": [training.new, training.plan, training.run, training.compare, training.withdraw],
    "Test and use a model": [models.evaluate, models.report, models.predict, models.export],
    ON_DEVICES: [training.split, devices.join, devices.doctor],
}


class Commands(TyperGroup):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:  # It may quote the file names that a shell filled in.
            error.message = escaped(error.message)  # type: ignore[misc]
            raise


app = typer.Typer(
    cls=Commands,
    help="Federated adversarial training for devices too small to train a model whole.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print("fade-flower", own_version())
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


for job, commands in JOBS.items():
    for command in commands:
        app.command(rich_help_panel=job)(command)
app.add_typer(fleet.app, name="fleet", rich_help_panel=ON_DEVICES)


def main() -> None:
    atexit.register(gc.freeze)  # Python would spend a second or two on taking torch apart.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path is printed as the bytes that it has.
        sys.stdout.reconfigure(errors="surrogateescape")
    try:
        with redirect_stdout(EscapedStream(sys.stdout)):
            app()
    except FadeError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        reason = f"{error.strerror}: {error.filename}" if error.filename else error
        sys.exit(escaped(f"Error: {reason}"))
