"""Which model a run tests and saves. Training always goes on from the last round's."""

from collections.abc import Mapping
from typing import Any

import torch
from flwr.app import Array, ArrayRecord

from fade_flower.app.runs.kept_rounds import BEST_ROUND
from fade_flower.app.runs.outcome_warnings import COLLAPSE
from fade_flower.core.models.architecture import KEPT, KEPT_MODEL, Tensors, released, under
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.server.round_hook import Line
from fade_flower.federation.wire.arrays import decode, encode

SCORE = f"{KEPT}score"
# Round t counts about as t to this power, so the last fifth of the rounds gives 87% of the average.
POWER = 8


class Last:
    def __init__(self, experiment: Experiment, checkpoint: ArrayRecord) -> None:
        """Take the keeper's state out of the checkpoint, so that no strategy sees it."""
        self._frozen = {name for layer in experiment.architecture.layers for name in layer.frozen}
        self.state: Mapping[str, Array] = {
            name: checkpoint.pop(name) for name in list(checkpoint) if name.startswith(KEPT)
        }
        """This goes into the checkpoint, where it takes the place of the last model."""

    def review(self, line: Line, arrays: ArrayRecord) -> None:
        """Take note of a round's model, and of its validation if it had one."""

    def facts(self) -> dict[str, Any]:
        """Return what the summary says of the kept model."""
        return {}

    def _model_in(self, arrays: ArrayRecord) -> Tensors:
        return decode({n: a for n, a in released(arrays).items() if n not in self._frozen})


class Best(Last):
    """Keeps the model with the best robust accuracy on validation data (Rice et al., 2020).

    Clean accuracy breaks ties.
    """

    def review(self, line: Line, arrays: ArrayRecord) -> None:
        if "validation_samples" not in line or COLLAPSE in line:
            return
        score = [line["validation_robust_accuracy"], line["validation_clean_accuracy"]]
        if score >= self._score()[:2]:
            own = {KEPT_MODEL + name: tensor for name, tensor in self._model_in(arrays).items()}
            own[SCORE] = torch.tensor([*score, line["round"]], dtype=torch.float64)
            self.state = encode(own)

    def facts(self) -> dict[str, Any]:
        return {BEST_ROUND: int(self._score()[2])} if self.state else {}

    def _score(self) -> list[float]:
        return decode({SCORE: self.state[SCORE]})[SCORE].tolist() if self.state else []


class Average(Last):
    """Keeps a polynomial-decay average (Shamir and Zhang, 2013), which suits any run's length."""

    def review(self, line: Line, arrays: ArrayRecord) -> None:
        model, share = self._model_in(arrays), (POWER + 1) / (line["round"] + POWER)
        earlier = {} if COLLAPSE in line else self.state  # The guard has given those rounds up.
        for name, average in decode(under(KEPT_MODEL, earlier)).items():
            if average.is_floating_point():
                model[name] = average.lerp(model[name], share)
        self.state = encode({KEPT_MODEL + name: tensor for name, tensor in model.items()})


KEEPERS = {"last": Last, "best": Best, "average": Average}
