"""The `fade` command. Each verb imports what it needs, so that `--help` and errors are quick."""

import io
import signal
import sys
from collections.abc import Callable

import typer

from fade_flower.cli import fleet_commands as devices
from fade_flower.cli import model_commands as models
from fade_flower.cli import training_commands as training
from fade_flower.errors import FadeError

ON_DEVICES = "Run on real devices"
JOBS: dict[str, list[Callable[..., None]]] = {
    "Train": [training.new, training.plan, training.run, training.compare, training.withdraw],
    "Test and use a model": [models.evaluate, models.report, models.predict, models.export],
    ON_DEVICES: [training.split, devices.join, devices.doctor],
}

app = typer.Typer(
    help="Federated adversarial training for devices too small to train a model whole.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for job, commands in JOBS.items():
    for command in commands:
        app.command(rich_help_panel=job)(command)
app.add_typer(devices.app, name="fleet", rich_help_panel=ON_DEVICES)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path is printed as the bytes that it has.
        sys.stdout.reconfigure(errors="surrogateescape")
    try:
        app()
    except FadeError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(
            f"Error: {error.strerror}: {error.filename}" if error.filename else f"Error: {error}"
        )
