"""Figures as the report and the model card both word them."""

from collections.abc import Mapping
from typing import Any

from fade_flower.methods.energy.totals import NOT_MEASURED, PARTS

NAMES = {"idle": "idle waiting", "radio": "the devices' radios", "communication": "the network"}


def quantity(value: float | None, unit: str = "") -> str:
    if value is None:
        return NOT_MEASURED
    return (f"{value:,.0f}" if value >= 100 else f"{value:.3g}") + (unit and f" {unit}")


def energy_rows(energy: Mapping[str, Any]) -> list[list[str]]:
    """Return a header, then the parts of the summary's `energy`, and what they come to."""
    rows = [["", "amount", "source"]]
    for part in PARTS:
        joules, sources = energy[f"{part}_joules"], " and ".join(energy["sources"][part])
        rows.append([NAMES.get(part, part), quantity(joules, "J"), sources * (joules is not None)])
    note = "" if energy["complete"] else "without what was not measured"
    return [
        *rows,
        ["in all", quantity(energy["total_joules"], "J"), note],
        ["cost", quantity(energy["cost"]), "in the currency of energy-price, by default euros"],
        ["CO2e", quantity(energy["co2e_grams"], "g"), "at carbon-intensity"],
    ]
