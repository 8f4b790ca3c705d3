"""`fade evaluate`: all that can be said of a run's model on its test images."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fade_flower.data import splits
from fade_flower.data.federated import FederatedData, load_data
from fade_flower.evaluation.accuracy import (
    STEPS,
    Attacker,
    ModelUnderTest,
    Pgd,
    Score,
    Verdicts,
    attack_of,
    standard_attack,
)
from fade_flower.evaluation.attackers import AutoAttack, autoattack_parts, require_autoattack
from fade_flower.evaluation.causes import with_dependence
from fade_flower.evaluation.dependence import dependence
from fade_flower.evaluation.eval_set import EvalSet, ModelsUnderTest, one_model
from fade_flower.evaluation.masking import check_masking
from fade_flower.evaluation.personal import LAST_ROUNDS, last_round, personal_models, protocol
from fade_flower.evaluation.sizing import bytes_per_image, fitting_batch, whole
from fade_flower.hardware import pick_device
from fade_flower.models.architecture import SERVER_STATE
from fade_flower.partition.costs import Costs
from fade_flower.runs.client_store import ClientStore
from fade_flower.runs.folder import RunFolder
from fade_flower.runs.trained import architecture_in, load_model, read_spec
from fade_flower.settings import Settings
from fade_flower.training.fast.rewrites import ready_to_attack
from fade_flower.training.local import Trainer


@dataclass(frozen=True)
class Request:
    attack: str = "pgd"
    steps: int = STEPS
    restarts: int = 1
    curve: Sequence[float] = ()
    """Further radii."""
    checks: bool = True


class Assessment:
    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self.folder, self.settings, self.summary = folder, settings, folder.read_summary()
        self.device, self.spec = pick_device(settings.device), read_spec(folder)
        model = load_model(folder.path)
        self.data: FederatedData = load_data(settings, self.spec, warn=True)
        self.depends_on = dependence(model, self.spec.shape, self.data.test)
        attacked = whole(lambda: ready_to_attack(model.to(self.device)))
        self.architecture = architecture_in(folder, settings)
        batch = fitting_batch(bytes_per_image(Costs(self.architecture, settings)), self.device)
        # FedBN's clients keep their BatchNorm beside the run only in a simulation.
        lacks_norms = settings.keeps_norms and not any(folder.clients.glob("*/*"))
        self.is_personal = settings.is_personal and not lacks_norms
        models_under_test = (
            self._personal(batch) if self.is_personal else one_model(ModelUnderTest(attacked))
        )
        images = self.data.test.sample(settings.test_samples)
        self.eval_set = EvalSet(models_under_test, images, self.device, batch)

    def _personal(self, batch: int) -> ModelsUnderTest:
        """By the run's own settings, so that the model does not adapt to another radius."""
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

    def report(self, request: Request) -> dict[str, Any]:
        radius, images = self.settings.radius, self.eval_set.images
        if request.attack == "autoattack":
            require_autoattack()
        verdicts = self.eval_set.judge(self._attacker(request, radius))
        score = Score.of(verdicts)
        report: dict[str, Any] = {"dataset": self.settings.dataset}
        report |= score.report(attack_of(self.settings, request.steps)) | self._named(request)
        report |= protocol(self.settings) if self.is_personal else {"comparable": True}
        report |= self.trust(request, score)
        classes, owners = self.spec.classes, self.data.owners_of(images)
        return report | {
            "by_class": [{"class": classes[n], **row} for n, row in _by(images.labels, verdicts)],
            "by_client": [{"client": n, **row} for n, row in _by(owners, verdicts)],
            "curve": self._curve(request, score),
        }

    def trust(self, request: Request, score: Score) -> dict[str, Any]:
        """`trusted` is None if nothing was checked, and nothing is known to be wrong."""
        radius = self.settings.radius
        checks = (
            check_masking(self.eval_set, radius, request.steps, self.settings.threat)
            if request.checks and radius
            else []
        )
        warnings = [*self._oddities(), *score.warnings()]
        failed = [check for check in checks if not check.passed]
        # AutoAttack has its own black-box part, and so stands where PGD's figure falls.
        is_doubtful = bool(score.masked) or (bool(failed) and request.attack == "pgd")
        if failed and not self.depends_on:  # Then AutoAttack is no remedy.
            findings = "; ".join(check.finding for check in failed)
            verdict = (
                "The robust accuracy cannot be trusted, and is likely too high. Use AutoAttack"
                if is_doubtful
                else "PGD is no fair test of this model, so quote only AutoAttack's figure"
            )
            warnings.append(f"{verdict}: {findings}.")
        found = {
            "checks": [asdict(check) for check in checks],
            "trusted": False if is_doubtful else True if checks or not radius else None,
            "warnings": warnings,
        }
        return with_dependence(found, self.depends_on)

    def _attacker(self, request: Request, radius: float) -> Attacker:
        if request.attack == "autoattack":
            return AutoAttack(radius, len(self.spec.classes), self.settings.threat)
        return Pgd(
            standard_attack(radius, request.steps, norm=self.settings.threat), request.restarts
        )

    def _named(self, request: Request) -> dict[str, Any]:
        if request.attack == "pgd":
            return {"restarts": request.restarts}
        parts = autoattack_parts(len(self.spec.classes))
        return {"attack": "autoattack", "attack_step_size": None, "attack_parts": parts}

    def _curve(self, request: Request, known: Score) -> list[dict[str, float]]:
        def robust(radius: float) -> int:
            if radius == self.settings.radius:
                return known.robust
            return Score.of(self.eval_set.judge(self._attacker(request, radius))).robust

        return [
            {"epsilon": radius, "robust_accuracy": robust(radius) / known.samples}
            for radius in sorted(set(request.curve))
        ]

    def _oddities(self) -> list[str]:
        found = []
        if (
            not self.settings.is_private
            and self.summary["data_fingerprint"] != self.data.fingerprint
        ):
            found.append(
                "These are not the images that the run had. Unless they have a test/ folder of "
                "their own, the model may have been trained on some of those tested."
            )
        if self.settings.is_personal and not self.is_personal:
            found.append("The clients' own BatchNorm is on their devices. This tests its average.")
        if self.settings.norm_sharing == "measured" and self.summary["status"] != "finished":
            found.append("The run is not finished, so its BatchNorm statistics may be out of date.")
        return found


def _by(groups: NDArray[np.int64], verdicts: Verdicts) -> list[tuple[int, dict[str, float]]]:
    scores = ((n, Score.of(verdicts[rows])) for n, rows in enumerate(splits.grouped(groups)))
    return [
        (
            number,
            {
                "samples": score.samples,
                "clean_accuracy": score.clean / score.samples,
                "robust_accuracy": score.robust / score.samples,
            },
        )
        for number, score in scores
        if score.samples
    ]
