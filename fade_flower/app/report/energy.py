"""The sections on energy, for a run and for a comparison."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from fade_flower.app.report import charts
from fade_flower.app.report.charts import Metrics
from fade_flower.app.report.page import Section
from fade_flower.app.report.wording import energy_rows, quantity
from fade_flower.federation.settings import Settings
from fade_flower.methods.energy.totals import NOT_MEASURED, PARTS, Totals

UNKNOWN = (
    "The energy that the clients used is unknown, since no sensor measured it, and the setting "
    "fleet-file does not describe their hardware."
)


def run_sections(lines: Metrics, settings: Settings) -> list[Section]:
    totals = _totals(lines)
    energy = totals.summary(settings)
    if not _is_known(totals):
        network = quantity(energy["communication_joules"], "J")
        return [Section("", f"{UNKNOWN} Moving the run's bytes took {network}, as modelled.")]
    seconds = energy["simulated_seconds"]
    text = f"On the simulated clock, the run took {quantity(seconds, 's')}." if seconds else ""
    sections = [Section("Energy", text, table=energy_rows(energy))]
    if totals.validations and not settings.is_private:
        sections += [_against_spending({"": [lines]})] if settings.traits.is_classifier else []
        sections.append(_validation(lines, settings))
    return sections


def comparison_sections(rows: Mapping[str, Sequence[Metrics]]) -> list[Section]:
    if not any(_is_known(_totals(lines)) for seeds in rows.values() for lines in seeds):
        return [Section("", UNKNOWN)]
    in_all, by_part = [["run", "in all", "simulated time", "sources"]], [["run", *PARTS]]
    for name, seeds in rows.items():
        totals = list(map(_totals, seeds))
        parts = [_mean([b.account.joules.get(part) for b in totals], "J") for part in PARTS]
        total = _mean([each.account.total for each in totals], "J")
        sources = {s for b in totals for each in b.account.sources.values() for s in each}
        seconds = _mean([each.simulated_seconds for each in totals], "s")
        in_all.append([name, total, seconds, ", ".join(sorted(sources))])
        by_part.append([name, *parts])
    text = "The mean over seeds. A total leaves out what was not measured."
    return [
        Section("Energy", text, table=in_all),
        Section("Energy by part", table=by_part),
        _against_spending(rows),
    ]


def _totals(lines: Metrics) -> Totals:
    totals = Totals()
    for line in lines:
        totals.add(line)
    return totals


def _is_known(totals: Totals) -> bool:
    """Return whether more is known than the network's part, which follows from the bytes alone."""
    return bool(totals.simulated_seconds or totals.account.joules.keys() - {"communication"})


def _mean(values: Sequence[float | None], unit: str) -> str:
    known = [value for value in values if value is not None]
    return quantity(fmean(known), unit) if len(known) == len(values) else NOT_MEASURED


def _against_spending(rows: Mapping[str, Sequence[Metrics]]) -> Section:
    joules, seconds, lacking = {}, {}, set[str]()
    for name, seeds in rows.items():
        spent, took = (defaultdict[int, list[tuple[float, float]]](list) for _ in range(2))
        for lines in seeds:
            totals = Totals()
            for line in lines:
                totals.add(line)
                if (robust := line.get("validation_robust_accuracy")) is not None:
                    spent[line["round"]].append((totals.account.total, robust))
                    if totals.simulated_seconds:
                        took[line["round"]].append((totals.simulated_seconds, robust))
            lacking |= {p for p, each in totals.account.sources.items() if NOT_MEASURED in each}
        joules[name], seconds[name] = list(spent.values()), list(took.values())
    left_out = ", ".join(part for part in PARTS if part in lacking)
    notes = [f"The joules leave out what was not measured of: {left_out}."] * bool(lacking)
    panels = {"joules": joules}
    if any(seconds.values()):
        panels["seconds on the simulated clock"] = seconds
    else:
        notes.append("Only a simulation with a fleet-file has a simulated clock.")
    text = "Robust accuracy on validation data, against all that was spent until then."
    return Section("Robustness against energy", text, charts.against_spending(panels), notes=notes)


def _validation(lines: Metrics, settings: Settings) -> Section:
    """Return the section on each way's cost of validating, from the mean of this run's."""
    done: list[Mapping[str, Any]] = [
        line["energy"]["validation"] for line in lines if "validation" in line["energy"]
    ]
    is_simulated = all(line["energy"]["simulated_seconds"] is not None for line in lines)
    if is_simulated and all(each["simulated_seconds"] for each in done):
        clock, one = "simulated", fmean(each["simulated_seconds"] for each in done)
        a_round = fmean(line["energy"]["simulated_seconds"] for line in lines)
    else:
        clock, one = "measured", fmean(each["seconds"] for each in done)
        waited = sum(each["seconds"] for each in done if not each["beside"])
        a_round = (sum(line["seconds"] for line in lines) - waited) / len(lines)
    known = [each["validation_joules"] for each in done if each["validation_joules"]]
    every = settings.evaluate_every or 10
    count = -(-len(lines) // every)
    often = "every round" if every == 1 else f"every {every} rounds"
    ways = {
        "only at the end": (1, one),
        often: (count, count * one),
        f"{often}, beside the next": (count, one + (count - 1) * max(0, one - a_round)),
    }
    chosen = 1 + settings.evaluate_beside if settings.evaluate_every else 0
    table = [["when", "validations", "time added", "energy"]]
    for place, (way, (times, seconds)) in enumerate(ways.items()):
        joules = quantity(times * fmean(known), "J") if known else NOT_MEASURED
        name = way + " (this run)" * (place == chosen)
        table.append([name, str(times), quantity(seconds, "s"), joules])
    sources = ", ".join(sorted({each["validation_source"] for each in done}))
    text = (
        f"Worked out from this run's mean validation. Its time is {clock}; its energy: {sources}. "
        "Beside a round, it is taken to have a processor of its own."
    )
    return Section("What validation costs", text, table=table)
