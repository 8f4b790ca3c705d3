"""The config that a Flower strategy sends with the model is followed, or refused."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fade_flower.core.options import values
from fade_flower.core.options.client import ClientOptions
from fade_flower.core.training.job import Job
from fade_flower.errors import FadeError

FOLLOWED = {
    "lr": "learning_rate",
    "learning-rate": "learning_rate",
    "weight-decay": "weight_decay",
    "proximal-mu": "proximal_mu",
}


def followed(config: Mapping[str, object]) -> dict[str, object]:
    """Return the settings among a config's keys. The others are the user's own."""
    named = ((values.plain_name(key), value) for key, value in config.items())
    return {FOLLOWED[name].replace("_", "-"): value for name, value in named if name in FOLLOWED}


def following(config: Mapping[str, object], job: Job, options: ClientOptions) -> Job:
    """Return the job as the config asks. A key that only repeats one of the settings may stand."""
    changes: dict[str, Any] = {}
    for key, value in config.items():
        if (name := values.plain_name(key)) in FOLLOWED:
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise FadeError(f"strategy: its config gives {key} = {value!r}, not 0 or more.")
            changes[FOLLOWED[name]] = float(value)
        elif name != "server-round" and options.written().get(name) != value:
            raise FadeError(
                f"strategy: its config gives {key} = {value!r}, which clients cannot follow. "
                f"They follow only {', '.join(FOLLOWED)}. Leave it out, and use the run's settings."
            )
    return replace(job, recipe=replace(job.recipe, **changes))
