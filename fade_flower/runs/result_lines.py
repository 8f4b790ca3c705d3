"""A run's result in words, the same on a terminal, in the report and in the model card."""

import math
from collections.abc import Mapping
from typing import Any


def attack_name(report: Mapping[str, Any]) -> str:
    name: str = "AutoAttack" if report["attack"] == "autoattack" else report["attack"].upper()
    return name + (f" with {report['restarts']} restarts" if report.get("restarts", 1) > 1 else "")


def warning_lines(report: Mapping[str, Any]) -> list[str]:
    return [f"Warning: {warning}" for warning in report.get("warnings", [])]


def probe_lines(summary: Mapping[str, Any]) -> list[str]:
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
    if "probe_accuracy" in report:
        return probe_lines(report)

    def figure(kind: str) -> str:
        low, high = report[f"{kind}_interval"]
        return f"{report[f'{kind}_accuracy']:.1%}  (95% interval {low:.1%} to {high:.1%})"

    return [
        f"Tested on {report['samples']:,} images of {report['dataset']}, "
        f"under {attack_name(report)} at radius {report['epsilon']:.4g}",
        f"  clean accuracy   {figure('clean')}",
        f"  robust accuracy  {figure('robust')}",
        *(f"Not comparable with a global test: {c}." for c in filter(None, [report.get("caveat")])),
        *warning_lines(report),
    ]


def privacy_lines(summary: Mapping[str, Any]) -> list[str]:
    lines = [f"Stopped early: {reason}." for reason in filter(None, [summary.get("stopped_early")])]
    if privacy := summary.get("privacy"):
        lines.append(
            "Each client's images are differentially private, with epsilon "
            f"{math.ceil(100 * privacy['epsilon']) / 100:g} at delta {privacy['delta']:.2g}."
        )
    return lines


def ending_lines(summary: Mapping[str, Any]) -> list[str]:
    return [*accuracy_lines(summary), *privacy_lines(summary)]
