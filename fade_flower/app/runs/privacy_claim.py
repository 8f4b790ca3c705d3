"""A private run's epsilon covers its own rounds, and not what its start-weights had learnt."""

import math
from collections.abc import Mapping
from typing import Any

START = "start_weights"
"""Under this key, a summary says what the starting weights had to do with the run's data."""
UNKNOWN_START: Mapping[str, Any] = {
    "may_know_test": False,
    "spared": 0,
    "trained_plainly": False,
    "privacy_spent": None,
    "is_all_counted": False,
}


def privacy_claim(summary: Mapping[str, Any]) -> str:
    own, start = _spending(summary["privacy"]), summary.get(START)
    if not start:
        return f"Each client's data is differentially private, with {own}."
    if start["trained_plainly"]:
        return (
            "The model is not differentially private, since its start-weights were trained on the "
            f"same data without privacy. This run's rounds alone spent {own}."
        )
    if earlier := start["privacy_spent"]:
        total = {key: summary["privacy"][key] + earlier[key] for key in earlier}
        is_sure = start["is_all_counted"]
        this = "This" if is_sure else "If the earliest start-weights were not trained on it, this"
        return (
            f"{this} run and those behind its start-weights have spent {_spending(total)} on the "
            f"same data. That holds for clients that had the same examples in each. This run's "
            f"rounds alone spent {own}."
        )
    return (
        "If the start-weights were not trained on it, each client's data is differentially "
        f"private, with {own}."
    )


def _spending(privacy: Mapping[str, float]) -> str:
    return f"epsilon {math.ceil(100 * privacy['epsilon']) / 100:g} at delta {privacy['delta']:.2g}"
