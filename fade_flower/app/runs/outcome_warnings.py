"""What a finished run should say about how its training went."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fade_flower.core.models.architecture import Part
from fade_flower.core.updates.bounding import BOUNDED
from fade_flower.federation.settings import Settings

# Both hold for the upper end of an accuracy's interval, so that a small test raises no alarm.
TIMES_CHANCE, SHARE_OF_CLEAN = 1.3, 0.25
COLLAPSE = "collapse"
FEWEST_SAMPLES, MOST_NAMED = 10, 10


def collapse_text(line: Mapping[str, Any]) -> str:
    """Return the warning for a round in which the guard stepped in."""
    good, steps = (line[COLLAPSE][key] for key in ("back_to_round", "attack_steps"))
    remedy = f"The model went back to round {good}" if good else "No round before it was good"
    return (
        f"Robust accuracy collapsed to {line['validation_robust_accuracy']:.1%} in the validation "
        f"of round {line['round']}. {remedy}, and the attack was raised to {steps} steps."
    )


def collapse_warnings(lines: Sequence[Mapping[str, Any]]) -> list[str]:
    return [collapse_text(line) for line in lines if COLLAPSE in line]


def bounding_warnings(lines: Sequence[Mapping[str, Any]]) -> list[str]:
    if not (rounds := Counter(client for line in lines for client in line.get(BOUNDED, ()))):
        return []
    named = [f"client {client} in {count}" for client, count in rounds.most_common(MOST_NAMED)]
    return [
        f"Updates were far too long, and were shortened: those of {', '.join(named)} of the "
        f"{len(lines)} rounds{', among others' * (len(rounds) > MOST_NAMED)}. Check each such "
        "device. If it is sound, lower learning-rate or raise update-bound."
    ]


def untrained_warnings(layers: Sequence[Part], lines: Sequence[Mapping[str, Any]]) -> list[str]:
    counts = (sum(line["layer_clients"][at] for line in lines) for at in range(len(layers)))
    pairs = zip(layers, counts, strict=True)
    if not (idle := [layer.name for layer, count in pairs if layer.trainable and not count]):
        return []
    return [
        f"No client trained the layer{'s' * (len(idle) > 1)} {', '.join(idle)} in any round, so "
        "the weights there are those of the start. Raise clients-per-round or num-server-rounds."
    ]


def knows_one_class(report: Mapping[str, Any]) -> bool:
    """Return whether the test was right on all of one class, and on nothing else."""
    accuracies = sorted(row["clean_accuracy"] for row in report.get("by_class", ()))
    return accuracies[-2:] == [0, 1] and report["samples"] >= FEWEST_SAMPLES


def weakness_warnings(report: Mapping[str, Any], settings: Settings, classes: int) -> list[str]:
    rate = "server-learning-rate" if settings.sharing.has_adaptive_server else "learning-rate"
    if knows_one_class(report) or report["clean_interval"][1] < TIMES_CHANCE / classes:
        return [
            f"The model does little better than guessing. Try more rounds, a lower {rate}, "
            "or a longer epsilon-delay and epsilon-ramp."
        ]
    if (
        settings.training_radius
        and report["robust_interval"][1] < SHARE_OF_CLEAN * report["clean_accuracy"]
    ):
        return [
            f"The model has almost no robustness at this radius. Try more rounds, a higher {rate}, "
            "a shorter epsilon-delay and epsilon-ramp, or more attack-steps."
        ]
    return []
