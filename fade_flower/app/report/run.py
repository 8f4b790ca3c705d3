"""The report of one run, finished or not."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from fade_flower.app.comparison.scoring import stored_evaluation
from fade_flower.app.report import charts, energy
from fade_flower.app.report.data_sections import data_sections
from fade_flower.app.report.page import Section, write_page
from fade_flower.app.runs.dependence import checked_summary
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.radius_curve import stored_curve
from fade_flower.app.runs.result_lines import (
    attack_name,
    attack_text,
    kept_lines,
    noun_of,
    pgd_beside,
    privacy_lines,
    result_lines,
    warning_lines,
)
from fade_flower.federation.settings.choices import data_name

LAYERS_TITLE = "Which layers were trained in which round"
MOST_CLASSES = 30
EXPECTED = "Under differential privacy, only the expected numbers are known."


def write_run_report(folder: RunFolder) -> Path:
    summary, settings, lines = (
        checked_summary(folder),
        folder.read_settings(),
        folder.read_metrics(),
    )
    lead = (
        f"{settings.strategy} trains {settings.model} on {data_name(settings.dataset)}, with seed "
        f"{settings.seed}: {len(lines):,} of {settings.num_server_rounds:,} rounds, "
        f"{summary['status']}. {summary.get('error', '')}"
    )
    sections = []
    if "robust_accuracy" in summary:
        sections.append(_result(summary, "Test accuracy"))
        compared = stored_evaluation(folder, settings.task.strong_attack)
        if strong := summary.get("strong_attack", compared):
            sections.append(_result(strong, f"Test accuracy under {attack_name(strong)}"))
    if "samples" in summary and not settings.traits.is_classifier:
        text, *notes = result_lines(summary)
        sections.append(Section(settings.task.result_title, text, notes=notes))
    sections += radius_sections({"": [folder]})
    sections += [_by_class(summary)] if summary.get("by_class") else []
    if lines:
        unsaid = [] if sections else warning_lines(summary)
        validated = "Validation is under PGD-20 alone." * settings.traits.is_classifier
        examples, split = data_sections(folder, "this run")
        sections += [
            *examples,
            Section("Learning curves", validated, charts.learning(lines), notes=unsaid),
            _memory(lines),
            _layers(summary["layers"], lines, EXPECTED * settings.is_private),
            *split,
            *energy.run_sections(lines, settings),
        ]
    table = [("setting", "value"), *((k, v) for k, v in settings.written().items() if v != "")]
    sections.append(Section("Settings", table=table, folded=True))
    return write_page(folder.report, folder.path.name, lead, sections)


def _result(summary: Mapping[str, Any], title: str) -> Section:
    def row(kind: str) -> list[str]:
        low, high = summary[f"{kind}_interval"]
        return [kind, f"{summary[f'{kind}_accuracy']:.1%}", f"{low:.1%} to {high:.1%}"]

    beside = [["under PGD-20 alone", f"{share:.1%}", ""] for share in pgd_beside(summary)]
    notes = [*warning_lines(summary), *kept_lines(summary), *privacy_lines(summary)]
    if not summary.get("comparable", True):
        notes += [f"Not comparable with a global test: {summary['caveat']}.", summary["model_note"]]
    return Section(
        title,
        f"Measured on {summary['samples']:,} test {noun_of(summary)}, "
        f"under {attack_text(summary)}. Clean accuracy is the share that the model gets right as "
        "they are, and robust accuracy the share that it still gets right after the attack.",
        table=[["", "accuracy", "95% interval"], row("clean"), row("robust"), *beside],
        notes=notes,
    )


def radius_sections(rows: Mapping[str, Sequence[RunFolder]]) -> list[Section]:
    """Return the chart of the curves that these runs have saved, if they have any."""
    tests = {name: [*filter(None, map(stored_curve, runs))] for name, runs in rows.items()}
    if not (every := [test for seeds in tests.values() for test in seeds]):
        return []
    ways = dict.fromkeys(
        f"on {test['samples']:,} test {noun_of(test)} under {attack_name(test)} in "
        f"{'L2' if test['threat'] == 'l2' else 'L-inf'}"
        for test in every
    )
    text = f"Measured {', or '.join(ways)}. At radius 0, it is the clean accuracy."
    text += " A band spans a row's seeds." * any(len(seeds) > 1 for seeds in tests.values())
    text += " Runs without a curve are left out." * (len(every) < sum(map(len, rows.values())))
    curves = {name: [test["curve"] for test in seeds] for name, seeds in tests.items() if seeds}
    notes = [*dict.fromkeys(line for test in every for line in warning_lines(test))]
    return [
        Section(
            "Robust accuracy against the radius", text, charts.against_radius(curves), notes=notes
        )
    ]


def _by_class(summary: Mapping[str, Any]) -> Section:
    rows = sorted(summary["by_class"], key=itemgetter("robust_accuracy", "clean_accuracy"))
    some = f"These are the {MOST_CLASSES} least robust of {len(rows):,} classes. "
    return Section(
        "Accuracy of each class",
        f"{some * (len(rows) > MOST_CLASSES)}After each name is its number of test "
        f"{noun_of(summary)}. Robust accuracy is under {attack_name(summary)}.",
        chart=charts.accuracy_of_classes(rows[:MOST_CLASSES]),
    )


def _layers(names: Sequence[str], lines: Sequence[Mapping[str, Any]], caveat: str) -> Section:
    if len(counts := {count for line in lines for count in line["layer_clients"]}) > 1:
        return Section(LAYERS_TITLE, caveat, charts.layers_trained({"": (names, lines)}))
    text = f"Every layer was trained in every round, by {counts.pop():g} of the clients. {caveat}"
    return Section(LAYERS_TITLE, text.strip())


def _memory(lines: Sequence[Mapping[str, Any]]) -> Section:
    needs = defaultdict[int, int](int)
    for line in lines:
        for budget, memory in zip(line["budget_bytes"], line["memory_bytes"], strict=True):
            needs[budget] = max(needs[budget], memory)
    return Section(
        "Memory",
        "The most that a client on each budget needed, as modelled by the planner.",
        chart=charts.memory_of_budgets(dict(sorted(needs.items()))),
    )
