"""Scoring the global model on the validation set or the test set."""

from typing import Literal

from flwr.app import ArrayRecord

from fade_flower.evaluation.accuracy import Score, evaluate, standard_attack
from fade_flower.experiment import Experiment
from fade_flower.federation.messages import decode
from fade_flower.federation.roster import Roster
from fade_flower.models.architecture import assemble
from fade_flower.training.update import ready_to_attack


class Examiner:
    def __init__(self, experiment: Experiment, roster: Roster) -> None:
        self.experiment, self.roster = experiment, roster

    def score(self, arrays: ArrayRecord, part: Literal["validation", "test"]) -> Score:
        experiment, settings = self.experiment, self.experiment.settings
        if part == "test":
            images = experiment.data.test.sample(settings.test_samples)
        else:
            images = experiment.data.validation.sample(settings.evaluate_samples)
        model = assemble(experiment.architecture.layers, decode(arrays)).to(experiment.device)
        return evaluate(
            ready_to_attack(model), images, standard_attack(settings.radius), experiment.device
        )
