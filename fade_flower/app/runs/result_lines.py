"""A run's result in words, the same on a terminal, in the report and in the model card."""

from collections.abc import Mapping
from typing import Any

from fade_flower.app.runs.privacy_claim import privacy_claim
from fade_flower.federation.progress import attack_title
from fade_flower.federation.settings.choices import data_name

LAST_MODEL = "last_model"


def attack_name(report: Mapping[str, Any]) -> str:
    name = attack_title(report["attack"])
    return name + (f" with {report['restarts']} restarts" if report.get("restarts", 1) > 1 else "")


def threat_text(radius: float, threat: str) -> str:
    return f"at radius {radius:.4g} in {'L2' if threat == 'l2' else 'L-inf'}"


def attack_text(report: Mapping[str, Any]) -> str:
    """Return the test's attack in words.

    A result that names no norm is from a version that had only L-inf.
    """
    threat = threat_text(report["epsilon"], report.get("threat", "linf"))
    usual = " ".join(filter(None, [attack_name(report), report.get("attacked"), threat]))
    return report.get("attack_in_words") or usual


def noun_of(report: Mapping[str, Any]) -> str:
    return str(report.get("noun", "images"))


def warning_lines(report: Mapping[str, Any]) -> list[str]:
    return [f"Warning: {warning}" for warning in report.get("warnings", [])]


def pgd_beside(report: Mapping[str, Any]) -> list[float]:
    """Return PGD-20's accuracy if the robust accuracy is another attack's, and else nothing."""
    return [report["pgd_accuracy"]] if report["attack"] == "cascade" else []


def result_lines(summary: Mapping[str, Any]) -> list[str]:
    """Return the result of a finished run, which has trained a classifier or an encoder."""
    if "probe_accuracy" not in summary:
        return accuracy_lines(summary)
    if summary["probe_accuracy"] is None:
        return ["No linear probe: it needs training and test images of two classes or more."]
    return [
        f"A linear probe, fitted to {summary['probe_labels']:,} labelled images, and tested on "
        f"{summary['samples']:,} clean images of {summary['dataset']}",
        f"  on the encoder     {summary['probe_accuracy']:.1%}",
        f"  before training    {summary['untrained_probe_accuracy']:.1%}",
        *warning_lines(summary),
    ]


def accuracy_lines(report: Mapping[str, Any]) -> list[str]:
    def figure(kind: str) -> str:
        low, high = report[f"{kind}_interval"]
        return f"{report[f'{kind}_accuracy']:.1%}  (95% interval {low:.1%} to {high:.1%})"

    strong = report.get("strong_attack")
    of_round = f" round {report['round']}" if "round" in report else ""
    return [
        f"Tested{of_round} on {report['samples']:,} {noun_of(report)} of "
        f"{data_name(report['dataset'])}, under {attack_text(report)}",
        f"  clean accuracy   {figure('clean')}",
        f"  robust accuracy  {figure('robust')}",
        *(
            f"  under PGD-20     {share:.1%}  (a weaker attack, which papers quote)"
            for share in pgd_beside(report)
        ),
        *(f"Not comparable with a global test: {c}." for c in filter(None, [report.get("caveat")])),
        *warning_lines(report),
        *(accuracy_lines({"dataset": report["dataset"], **strong}) if strong else ()),
    ]


def kept_lines(summary: Mapping[str, Any]) -> list[str]:
    """Say which model was tested, if it need not be the last, and how the last does."""
    if not (last := summary.get(LAST_MODEL)):
        return []
    best = summary.get("best_round")
    kept = f"that of round {best}, whose validation was the best" if best else "the rounds' average"
    return [
        f"This model is {kept}. The last round's has {last['clean_accuracy']:.1%} clean and "
        f"{last['robust_accuracy']:.1%} robust accuracy."
    ]


def privacy_lines(summary: Mapping[str, Any]) -> list[str]:
    lines = [f"Stopped early: {reason}." for reason in filter(None, [summary.get("stopped_early")])]
    return [*lines, privacy_claim(summary)] if summary.get("privacy") else lines
