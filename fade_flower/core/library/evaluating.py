"""Testing a user's model on a user's Dataset."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fade_flower.core.data.datasets import DatasetSamples, item_of, length_of
from fade_flower.core.evaluation.accuracy import ModelUnderTest, Score, attack_of, judge
from fade_flower.core.evaluation.attackers import AttackChoice
from fade_flower.core.evaluation.causes import with_dependence
from fade_flower.core.evaluation.dependence import dependence
from fade_flower.core.evaluation.masking import SAMPLES, check_masking, masking_warning
from fade_flower.core.evaluation.sizing import BATCH, fitting_batch
from fade_flower.core.hardware import pick_device
from fade_flower.core.library.layers import CPU, NORMALISED, Layers, spec_of, twin_of
from fade_flower.core.models.architecture import assemble
from fade_flower.core.models.blueprint import logits_in
from fade_flower.core.options.client import ClientOptions
from fade_flower.core.options.topics import WITH_PGD
from fade_flower.core.partition.tracing import Trace
from fade_flower.core.training.attacks import input_gradient, summed_cross_entropy
from fade_flower.core.training.fast.kernels import with_quick_kernels
from fade_flower.core.training.fast.rewrites import ready_to_attack


@dataclass(frozen=True)
class Evaluation:
    """Holds the result of a test.

    `clean_accuracy` and `robust_accuracy` are shares of the `samples`. `pgd_accuracy` is that under
    PGD alone, or None after AutoAttack. `warnings` says why a figure may be wrong, and `report`
    has all that `fade evaluate --json` would print of it, such as the 95% intervals.
    """

    clean_accuracy: float
    robust_accuracy: float
    pgd_accuracy: float | None
    samples: int
    attack: str
    epsilon: float
    warnings: list[str]
    report: Mapping[str, Any] = field(repr=False)

    @classmethod
    def of(cls, report: Mapping[str, Any]) -> "Evaluation":
        shown: dict[str, Any] = {name: report.get(name) for name in cls.__dataclass_fields__}
        shown["report"] = report
        return cls(**shown)


class _Logits(nn.Module):
    def forward(self, output: object) -> Tensor:
        return logits_in(output)


def evaluate_model(
    model: nn.Module | Layers,
    dataset: Any,
    attack: AttackChoice,
    options: ClientOptions,
    *,
    samples: int,
    checks: bool,
) -> Evaluation:
    """Test a copy of the model's modules, so that the model keeps its mode, device and layout."""
    if isinstance(model, Layers):
        spec, tensors = model.architecture.spec, twin_of(model.model).state_dict()
        twin: nn.Module = assemble(model.architecture.layers, tensors)
    else:
        length_of(dataset)
        spec = spec_of(model, tuple(item_of(dataset, 0)[0].shape))
        twin = nn.Sequential(twin_of(model), _Logits())
    images, twin = DatasetSamples.of(dataset, spec), twin.eval().requires_grad_(False)
    causes = dependence(twin, spec.shape) if len(spec.shape) == 3 else []
    device, image_bytes = pick_device(options.device), _bytes_per_image(twin, spec.shape)
    tested = ModelUnderTest(with_quick_kernels(ready_to_attack(twin.to(device))))
    batch = fitting_batch(image_bytes, device)

    def score(choice: AttackChoice, count: int) -> Score:
        chosen, attacker = images.sample(count), choice.attacker(len(spec.classes), options)
        blocks = ((start, chosen[start : start + BATCH]) for start in range(0, len(chosen), BATCH))
        found = (judge(tested, own.read(), attacker, device, batch, at) for at, own in blocks)
        return sum(map(Score.of, found), Score())

    report = score(attack, samples).report(attack_of(options, attack.steps), attack.name)
    if checks and attack.radius:
        few = partial(score, count=min(samples or SAMPLES, SAMPLES))
        made = check_masking(few, spec.shape, attack.radius, attack.steps, options.threat)
        failed = [check for check in made if not check.passed]
        is_doubtful = bool(failed) and attack.name in WITH_PGD
        report |= {"checks": list(map(asdict, made)), "trusted": not is_doubtful}
        if failed and not causes:
            report["warnings"].append(masking_warning(failed, is_doubtful=is_doubtful))
    if not isinstance(model, Layers) and model in NORMALISED:
        report["warnings"].append(
            "The model was cut with a mean and std, but got plain pixels here. Test its layers."
        )
    return Evaluation.of(with_dependence(report, causes))


def _bytes_per_image(model: nn.Module, shape: tuple[int, ...]) -> int:
    """Measure an attack's step on two images, since a model that is not cut has no plan."""
    with Trace() as trace:
        pixels, labels = torch.zeros(2, *shape, device=CPU), torch.zeros(2, dtype=torch.long)
        input_gradient(model, pixels, labels, summed_cross_entropy)
    return int(trace.peak) // 2
