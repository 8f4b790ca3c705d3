"""These helpers make a run only once, and print a table. They are not run directly."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import fade_flower
from fade_flower.app.launch.app_folder import Config
from fade_flower.app.runs.folder import RunFolder

SMALL = Path(__file__).parents[2] / "experiments/small/fashion-mnist.toml"


def finished(out: Path, *configs: Config) -> RunFolder:
    folder = RunFolder(out)
    if folder.is_empty() or folder.read_summary()["status"] != "finished":
        fade_flower.run(*configs, out=out, resume=True, runtime="local", report=False)
    return folder


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
