"""`fade evaluate`: all that can be said of a run's model on its test images."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from fade_flower.app.data.loading import load_data
from fade_flower.app.runs.data_warnings import UNCHECKED, data_warnings
from fade_flower.app.runs.fingerprint import is_same_data, unchecked_text
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.outcome_warnings import knows_one_class
from fade_flower.app.runs.trained import assembled, read_spec, read_trained
from fade_flower.core.evaluation.accuracy import (
    NO_SCORES,
    STEPS,
    ModelUnderTest,
    Score,
    Scores,
    attack_of,
    rows_of,
    scores_by,
)
from fade_flower.core.evaluation.attackers import AttackChoice
from fade_flower.core.evaluation.causes import Cause, with_dependence
from fade_flower.core.evaluation.dependence import dependence
from fade_flower.core.evaluation.eval_set import EvalSet, ModelsUnderTest, in_test_order, one_model
from fade_flower.core.evaluation.masking import SAMPLES, check_masking, masking_warning
from fade_flower.core.evaluation.sizing import block_size, bytes_per_image, fitting_batch, whole
from fade_flower.core.hardware import pick_device
from fade_flower.core.models.architecture import SERVER_STATE
from fade_flower.core.options.topics import WITH_PGD
from fade_flower.core.partition.costs import Costs
from fade_flower.core.training.fast.kernels import with_quick_kernels
from fade_flower.core.training.fast.rewrites import ready_to_attack
from fade_flower.core.training.local import Trainer
from fade_flower.federation.data.federated import FederatedData
from fade_flower.federation.node.client_store import ClientStore
from fade_flower.federation.personal import LAST_ROUNDS, last_round, personal_models, protocol
from fade_flower.federation.progress import ProgressLines
from fade_flower.federation.settings import Settings


@dataclass(frozen=True)
class Request:
    attack: str = "cascade"
    steps: int = STEPS
    restarts: int = 1
    curve: Sequence[float] = ()
    """Further radii."""
    checks: bool = True
    round: int | None = None


class Interrupted(KeyboardInterrupt):
    """This is raised when Ctrl-C ends a test, which had got as far as its `report` says."""

    def __init__(self, report: dict[str, Any]) -> None:
        self.report = report


class BaseAssessment(ABC):
    """Makes the report of a test, wherever the images are."""

    depends_on: list[Cause]
    protocol: Mapping[str, object]
    so_far = NO_SCORES
    """What `scores` has counted in its latest call, if it can be interrupted."""

    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self.folder, self.settings, self.summary = folder, settings, folder.read_summary()
        self.spec = read_spec(folder)

    @abstractmethod
    def scores(self, attack: AttackChoice, samples: int) -> Scores:
        """Score at most so many of the test images, or all of them with 0."""

    def report(self, request: Request) -> dict[str, Any]:
        """Return the whole report, or raise `Interrupted` with as much of it as is known."""
        attack = AttackChoice(request.attack, self.settings.radius, request.steps, request.restarts)
        scores = None
        try:
            scores = self.scores(attack, self.settings.test_samples)
            curve = self._curve(attack, request.curve, scores.total)
            return self._described(request, scores) | {
                "curve": curve,
                "rounds": self.summary["rounds"],
            }
        except KeyboardInterrupt:
            if not (known := scores or self.so_far).total.samples:
                raise
            report = self._described(replace(request, checks=False), known)
            unfinished = (
                "its checks and curve" if scores else f"the other {self.settings.task.noun}"
            )
            report["warnings"].append(f"The test was interrupted before {unfinished}.")
            raise Interrupted(report | {"curve": [], "interrupted": True}) from None

    def _described(self, request: Request, scores: Scores) -> dict[str, Any]:
        return {
            "dataset": self.settings.dataset,
            **({"round": request.round} if request.round else {}),
            **scores.total.report(attack_of(self.settings, request.steps), request.attack),
            **self._named(request),
            **self.protocol,
            **self.trust(request, scores.total),
            "by_class": rows_of(scores.by_class, "class", self.spec.classes),
            "by_client": rows_of(scores.by_client, "client"),
        }

    def trust(self, request: Request, score: Score) -> dict[str, Any]:
        """Return the report's entries on whether the result can be trusted.

        `trusted` is None if nothing was checked, and nothing is known to be wrong.
        """
        radius = self.settings.radius

        def sampled(attack: AttackChoice) -> Score:
            return self.scores(attack, SAMPLES).total

        checks = (
            check_masking(sampled, self.spec.shape, radius, request.steps, self.settings.threat)
            if request.checks and radius and self.settings.task.checks_model
            else []
        )
        warnings = [*self.oddities(), *score.warnings()]
        failed = [check for check in checks if not check.passed]
        # AutoAttack has its own black-box part, and so stands where PGD's figure falls.
        is_doubtful = bool(score.masked) or (bool(failed) and request.attack in WITH_PGD)
        if failed and knows_one_class(self.summary):
            warnings.append(
                "The model is right on one class alone. No attack can change an answer that "
                "ignores the input, so its robust accuracy means nothing."
            )
        elif failed and not self.depends_on:  # Then AutoAttack is no remedy.
            warnings.append(masking_warning(failed, is_doubtful=is_doubtful))
        found = {
            "checks": [asdict(check) for check in checks],
            "trusted": False if is_doubtful else True if checks or not radius else None,
            "warnings": warnings,
        }
        return with_dependence(found, self.depends_on)

    def _named(self, request: Request) -> dict[str, Any]:
        named = self.settings.task.wording(self.settings, request.attack)
        if request.attack == "pgd":
            return named | {"restarts": request.restarts}
        if request.attack in WITH_PGD:
            return named
        return self.settings.task.strong_facts(len(self.spec.classes)) | named

    def _curve(
        self, attack: AttackChoice, radii: Sequence[float], known: Score
    ) -> list[dict[str, float]]:
        def robust(radius: float) -> float:
            other, samples = replace(attack, radius=radius), self.settings.test_samples
            score = known if other == attack else self.scores(other, samples).total
            return score.robust / score.samples

        return [{"epsilon": each, "robust_accuracy": robust(each)} for each in sorted(set(radii))]

    def oddities(self) -> list[str]:
        found = data_warnings(self.summary, self.settings)
        is_going = self.summary["status"] != "finished" and not self.folder.round
        if self.settings.norm_sharing == "measured" and is_going:
            found.append("The run is not finished, so its BatchNorm statistics may be out of date.")
        return found


class Assessment(BaseAssessment):
    """Tests the model on this machine."""

    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        super().__init__(folder, settings)
        self.device = pick_device(settings.device)
        self.architecture, tensors = read_trained(folder)
        model = assembled(self.architecture, tensors)
        self.data: FederatedData = load_data(settings, self.spec, warn=True).for_model(tensors)
        del tensors
        is_checked = settings.task.checks_model
        self.depends_on = dependence(model, self.spec.shape, self.data.test) if is_checked else []
        attacked = whole(lambda: with_quick_kernels(ready_to_attack(model.to(self.device))))
        costs = Costs(self.architecture, settings)
        batch = fitting_batch(bytes_per_image(costs), self.device)
        # FedBN's clients keep their BatchNorm beside the run only in a simulation.
        lacks_norms = settings.keeps_norms and not any(folder.clients.glob("*/*"))
        self.is_personal = settings.is_personal and not lacks_norms
        self.protocol = protocol(settings) if self.is_personal else {"comparable": True}
        models_under_test = (
            self._personal(batch) if self.is_personal else one_model(ModelUnderTest(attacked))
        )
        images = self.data.test.sample(settings.test_samples)
        self.eval_set = EvalSet(
            models_under_test, images, self.device, batch, block_size(costs, self.device)
        )

    def _personal(self, batch: int) -> ModelsUnderTest:
        """Return what makes each client's own model.

        It goes by the run's own settings, so that the model does not adapt to another radius.
        """
        settings, store = self.folder.read_settings(), ClientStore(self.folder.clients)
        trainer = Trainer(settings, self.architecture, self.device)
        checkpoint = self.folder.read_tensors(self.folder.checkpoint)
        rounds = checkpoint.get(SERVER_STATE + LAST_ROUNDS)
        return lambda images: personal_models(
            trainer,
            self.data,
            images,
            checkpoint,
            kept=lambda client: store.load(client, last_round(rounds, client)),
            clients=sorted(set(range(settings.num_clients)) - settings.withdrawn_clients),
            at_once=batch,
        )

    def scores(self, attack: AttackChoice, samples: int) -> Scores:
        block = attack.block(self.eval_set.block)
        images = in_test_order(self.eval_set.images.sample(samples), block)
        attacker = self.settings.task.attacker(attack, self.settings, len(self.spec.classes))
        groups = images.labels, self.data.owners_of(images)
        self.so_far, lines = NO_SCORES, ProgressLines(attack)
        for rows, verdicts in replace(self.eval_set, images=images, block=block).blocks(attacker):
            by_group = (scores_by(each[rows], verdicts) for each in groups)
            self.so_far = self.so_far.plus(Scores(Score.of(verdicts), *by_group))
            lines.log(self.so_far.total, len(images))
        return self.so_far

    def oddities(self) -> list[str]:
        found, run = [], self.folder.read_settings()
        is_same = is_same_data(self.summary, self.data.fingerprint, run)
        if is_same is None and not self.summary.get(UNCHECKED):
            found.append(unchecked_text(run.task.noun))
        if is_same is False:
            found.append(
                f"These are not the {run.task.noun} that the run had. The model may have been "
                "trained on some of those tested."
            )
        if self.settings.is_personal and not self.is_personal:
            found.append("The clients' own BatchNorm is on their devices. This tests its average.")
        return found + super().oddities()
