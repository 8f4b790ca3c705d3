"""Scoring the model: on simulated nodes, on devices that hold the images, or on the server."""

import math
from contextlib import suppress
from typing import Any

import torch
from flwr.app import ArrayRecord

from fade_flower.core.data.samples import Samples
from fade_flower.core.evaluation.accuracy import (
    NO_SCORES,
    ByGroup,
    Score,
    Scores,
    added,
    attack_of,
    rows_of,
)
from fade_flower.core.evaluation.attackers import AttackChoice
from fade_flower.core.evaluation.causes import Cause, with_dependence
from fade_flower.core.evaluation.dependence import dependence
from fade_flower.core.evaluation.eval_set import EvalSet, in_test_order, one_model
from fade_flower.core.evaluation.sizing import fitting_batch, room_for_images
from fade_flower.core.models.architecture import Tensors, released
from fade_flower.core.training.prefix import frozen_model
from fade_flower.core.updates.sums import BadUpdate
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.node.evaluate import held_out, model_under_test, score_batches
from fade_flower.federation.node.runtime import workers_on
from fade_flower.federation.progress import ProgressLines
from fade_flower.federation.server.protection import Folder
from fade_flower.federation.server.roster import Roster
from fade_flower.federation.server.score_requests import MOST_PARTS, ScoreRequests
from fade_flower.federation.wire.messages import EvalRequest, HeldOut

TEST = "cascade"


class Evaluator:
    """Validates and tests a run's model, wherever its held-out examples are."""

    def __init__(self, experiment: Experiment, roster: Roster, folder: Folder) -> None:
        self.experiment, self.roster = experiment, roster
        self.requests = ScoreRequests(experiment, roster, folder)

    def validation(self, arrays: ArrayRecord) -> dict[str, Any]:
        """Validate the model, and return the entries for the round's line of metrics."""
        if not (score := self._scores(arrays, "validation").total).samples:
            return {}
        return {
            "validation_clean_accuracy": score.clean / score.samples,
            "validation_robust_accuracy": score.robust / score.samples,
            "validation_samples": score.samples,
        }

    def test(self, arrays: ArrayRecord) -> dict[str, Any]:
        """Test the model, and return the entries for the summary."""
        settings, scores = self.experiment.settings, self._scores(arrays, "test")
        report = scores.total.report(attack_of(settings), TEST) | settings.task.wording(
            settings, TEST
        )
        if not (settings.is_private and settings.data_is_on_devices):  # It would tell their labels.
            classes = self.experiment.architecture.spec.classes
            report["by_class"] = rows_of(scores.by_class, "class", classes)
        if samples := settings.task.strong_samples(settings):
            report["strong_attack"] = self._under_strong_attack(arrays, samples)
        return with_dependence(report, self.dependence(arrays))

    def _under_strong_attack(self, arrays: ArrayRecord, samples: int) -> dict[str, Any]:
        settings, data = self.experiment.settings, self.experiment.data
        attack = AttackChoice(settings.task.strong_attack, settings.radius)
        if data is None or settings.is_personal:
            score = self.requests.ask_clients(arrays, "test", samples, attack).total
        else:
            images = in_test_order(data.test.sample(samples), self.requests.test_block)
            backbone = self.requests.backbone(released(arrays))
            score = self._score_alone(backbone, images, attack, self.requests.test_block)
        report = score.report(attack_of(settings), attack.name)
        return report | settings.task.wording(settings, attack.name)

    def dependence(self, arrays: ArrayRecord, stop: int | None = None) -> list[Cause]:
        """Return why an output of the layers up to `stop` depends on more than its own input."""
        if not self.experiment.settings.task.checks_model:
            return []
        layers = self.experiment.architecture.layers[:stop]
        data, shape = self.experiment.data, self.experiment.architecture.spec.shape
        tensors = self.requests.backbone(released(arrays))
        model = frozen_model(layers, tensors, torch.device("cpu"), sliced=False)
        return dependence(model, shape, data.test if data else None)

    def _scores(self, arrays: ArrayRecord, part: HeldOut) -> Scores:
        experiment, settings = self.experiment, self.experiment.settings
        samples = settings.test_samples if part == "test" else settings.evaluate_samples
        attack = AttackChoice(TEST if part == "test" else "pgd", settings.radius)
        if (data := experiment.data) is None or settings.is_personal:
            return self.requests.ask_clients(arrays, part, samples, attack)
        request, backbone = (
            self.requests.request(part, samples, attack),
            self.requests.backbone(released(arrays)),
        )
        images = held_out(data, request)
        if part == "validation" and settings.evaluate_beside:
            return Scores(self._score_alone(backbone, images, attack), {}, {})
        starts, scores = range(0, len(images), request.block), NO_SCORES
        at_once = max(len(self.roster.simulated), workers_on(experiment.device, settings)[0])
        parts = 2 * MOST_PARTS if part == "test" else 1
        count = at_once * max(1, math.ceil(len(starts) / at_once / parts))
        lines = ProgressLines(attack)
        for first in range(0, len(starts), count):
            by_class = self._share_out(backbone, images, request, starts[first : first + count])
            scores = scores.plus(Scores(sum(by_class.values(), Score()), by_class, {}))
            lines.log(scores.total, len(images))
        return scores

    def _score_alone(
        self, backbone: Tensors, images: Samples, attack: AttackChoice, block: int = 0
    ) -> Score:
        """Score the model on this thread, while the nodes and their workers may be at the next
        round.
        """
        experiment, device = self.experiment, self.experiment.device
        tested = model_under_test(experiment.architecture, backbone, device)
        batch = fitting_batch(self.requests.image_bytes, device)
        attacker = experiment.settings.task.attacker(
            attack, experiment.settings, len(experiment.architecture.spec.classes)
        )
        eval_set = EvalSet(one_model(tested), images, device, batch, block or max(1, len(images)))
        score, lines = Score(), ProgressLines(attack)
        for _, verdicts in eval_set.blocks(attacker):
            lines.log(score := score + Score.of(verdicts), len(images))
        return score

    def _share_out(
        self, backbone: Tensors, images: Samples, request: EvalRequest, starts: range
    ) -> ByGroup:
        """Score the images on the simulated nodes, which take the blocks in turn.

        The server scores those that none has.
        """
        most = min(len(starts), room_for_images(self.requests.image_bytes, self.experiment.device))
        nodes = self.roster.simulated[:most] if len(starts) > 1 else []
        shares = {node: list(starts[at :: len(nodes)]) for at, node in enumerate(nodes)}
        shared = request.model_copy(update={"nodes_at_once": len(nodes)})
        requests = {node: shared.model_copy(update={"starts": own}) for node, own in shares.items()}
        replies, parts, left = self.requests.send(requests, backbone), [], set(starts)
        for node, share in shares.items():
            with suppress(BadUpdate):
                by_class = self.requests.checked(replies.get(node), len(images)).by_class
                scored = sum(score.samples for score in by_class.values())
                if scored == sum(min(request.block, len(images) - start) for start in share):
                    parts.append(by_class)
                    left.difference_update(share)
        if left:
            rest = request.model_copy(update={"starts": sorted(left)})
            parts.append(score_batches(rest, self.experiment.architecture, backbone, images))
        return added(parts)
