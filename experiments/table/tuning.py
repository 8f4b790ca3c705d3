"""The same four choices of optimiser and clipping for each row of the table, in short runs.

    python experiments/table/tuning.py runs/tuning [--data-dir FASHION_MNIST]

They are scored on validation data. Figures are appended to a file, so a second call carries on.
"""

import json
from pathlib import Path
from typing import Any

import typer

import fade_flower
from fade_flower.app.cli.compare_file import Flags, design_of
from fade_flower.app.comparison.scoring import validation_of
from fade_flower.app.runs.folder import RunFolder

HERE = Path(__file__).parent
RESULTS = HERE / "tuning.jsonl"
SHORT = {"evaluate-every": 0, "collapse-guard": False, "evaluate-samples": 1000, "test-samples": 1}
ADAM = {"recipe": "one-step", "num-server-rounds": 120, "local-steps": 1}
ADAM |= {"server-learning-rate": 0.06}
SGD = {"recipe": "multi-step", "num-server-rounds": 30, "local-steps": 4}
SGD |= {"server-learning-rate": 1, "server-momentum": 0.6}
CHOICES = {
    "Adam, clipped": ADAM | {"gradient-clip": 1},
    "Adam": ADAM | {"gradient-clip": 0},
    "SGD, clipped": SGD | {"gradient-clip": 1, "learning-rate": 0.5},
    "SGD": SGD | {"gradient-clip": 0, "learning-rate": 0.07},
}


def known() -> dict[tuple[str, str], Any]:
    lines = map(json.loads, RESULTS.read_text().splitlines())
    return {(line["row"], line["choice"]): line for line in lines}


def main(out: Path, data_dir: str = "", only: list[str] | None = None) -> None:
    RESULTS.touch()
    design = design_of([str(HERE / "fashion-mnist.toml")], Flags((), {}, (), None))
    print("| row |", " | ".join(CHOICES), "|")
    for row in (row for row in design.rows if not only or row.name in only):
        for number, (choice, own) in enumerate(CHOICES.items()):
            if (row.name, choice) not in known():
                given = {k: v for k, v in row.given.items() if k not in {*ADAM, *SGD}}
                given |= SHORT | own | {"data-dir": data_dir, "report": False}
                place = out / f"{row.name}-{number}"
                run = fade_flower.run(given, out=place, resume=True, runtime="local")
                robust, clean = validation_of(RunFolder(run))
                line = {"row": row.name, "choice": choice, "clean": clean, "robust": robust}
                with RESULTS.open("a") as file:
                    print(json.dumps(line), file=file)
        lines = (known()[row.name, choice] for choice in CHOICES)
        cells = (f"{100 * each['clean']:.1f} / {100 * each['robust']:.1f}" for each in lines)
        print(f"| {row.name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    typer.run(main)
