"""Printing predictions as they come, a line for each."""

import json
from collections.abc import Iterable

from fade_flower.app.runs.prediction import Prediction
from fade_flower.core.file_names import legible, printable


def show_lines(predictions: Iterable[Prediction]) -> None:
    for name, label, probability in predictions:
        print(printable(name), printable(label), f"{probability:.4f}", sep="\t")


def show_json(predictions: Iterable[Prediction]) -> None:
    """Print one array, which is closed even if some inputs fail."""
    print("[", end="")
    try:
        for place, each in enumerate(predictions):
            row = json.dumps(each._asdict() | {"input": legible(each.input)})
            print(",\n " if place else "\n ", row, end="")
    finally:
        print("\n]")
