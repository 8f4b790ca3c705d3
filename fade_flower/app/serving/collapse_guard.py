"""A guard against catastrophic overfitting (Wong et al., 2020), which the training loss hides.

A model may learn to defeat only its own cheap attack. The validation's PGD-20 shows that, and the
guard reads nothing else. Only the model goes back: rounds, costs and privacy count on.
"""

import logging
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace

import torch
from flwr.app import Array, ArrayRecord

from fade_flower.app.runs.outcome_warnings import COLLAPSE, collapse_text
from fade_flower.core.evaluation.accuracy import wilson_interval
from fade_flower.core.models.architecture import MODEL_ONLY, SERVER_STATE, under
from fade_flower.core.training.methods import SHARED
from fade_flower.core.training.recipe import attack_steps, radius_share
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.personal import LAST_ROUNDS
from fade_flower.federation.server.failures import LOWERED
from fade_flower.federation.server.round_hook import Line
from fade_flower.federation.settings.choices import GUARD_STEPS
from fade_flower.federation.wire.arrays import decode, encode

log = logging.getLogger(__name__)

GUARD = f"{SERVER_STATE}guard/"
WATCH, GOOD = f"{GUARD}watch", f"{GUARD}good/"
# These describe the clients, who do not go back.
OF_CLIENTS = SERVER_STATE + LAST_ROUNDS, SERVER_STATE + LOWERED, SHARED
# Robust accuracy has collapsed if its whole interval lies under either share.
SHARE_OF_BEST, SHARE_OF_CLEAN = 0.5, 0.1


@dataclass(frozen=True)
class Watch:
    least_steps: float = 0
    good_round: float = 0
    best: float = 0
    """The highest lower end that robust accuracy's interval has had."""


class CollapseGuard:
    def __init__(self, experiment: Experiment, checkpoint: ArrayRecord) -> None:
        """Take the guard's state out of the checkpoint, so that no strategy sees it."""
        self.experiment, self.settings = experiment, experiment.settings
        self._frozen = {name for layer in experiment.architecture.layers for name in layer.frozen}
        own = {name: checkpoint.pop(name) for name in list(checkpoint) if name.startswith(GUARD)}
        self._good = under(GOOD, own)
        self._watch = Watch(*decode(own)[WATCH].tolist()) if own else Watch()
        experiment.least_attack_steps = int(self._watch.least_steps)

    def state(self) -> Mapping[str, Array]:
        """Return the guard's arrays for the checkpoint."""
        if self._watch == Watch():
            return {}
        watch = torch.tensor(astuple(self._watch), dtype=torch.float64)
        return {GOOD + name: array for name, array in self._good.items()} | encode({WATCH: watch})

    def review(self, line: Line, arrays: ArrayRecord) -> ArrayRecord:
        """Return the arrays from which the run goes on. A collapse is added to the line."""
        settings, watch, now = self.settings, self._watch, line["round"]
        if not (settings.collapse_guard and "validation_samples" in line):
            return arrays
        steps = max(attack_steps(settings, now), int(watch.least_steps))
        if steps >= GUARD_STEPS or radius_share(settings, now) < 1:
            return arrays
        samples = line["validation_samples"]
        low, high = wilson_interval(round(line["validation_robust_accuracy"] * samples), samples)
        if high < max(
            SHARE_OF_BEST * watch.best, SHARE_OF_CLEAN * line["validation_clean_accuracy"]
        ):
            return self._recover(line, arrays, min(GUARD_STEPS, 2 * steps + 1))
        if high >= watch.best:  # A round on the way down is no place to go back to.
            self._good = _copied({n: a for n, a in arrays.items() if n not in self._frozen})
            self._watch = replace(watch, good_round=now, best=max(watch.best, low))
        return arrays

    def _recover(self, line: Line, arrays: ArrayRecord, steps: int) -> ArrayRecord:
        self._watch = replace(self._watch, least_steps=steps)
        self.experiment.least_attack_steps = steps
        line[COLLAPSE] = {"back_to_round": int(self._watch.good_round), "attack_steps": steps}
        log.warning("%s", collapse_text(line))
        if not self._good:
            return arrays
        # A withdrawal drops the good round's measured BatchNorm.
        measured = {n: a for n, a in arrays.items() if n.startswith(MODEL_ONLY)}
        stays = {n: a for n, a in arrays.items() if n in self._frozen or n.startswith(OF_CLIENTS)}
        return ArrayRecord(measured | _copied(self._good) | stays)


def _copied(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Copy the arrays, since a checkpoint cannot hold the same bytes under two names."""
    return encode(decode(arrays))
