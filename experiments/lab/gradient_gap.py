"""What lambda is meant to shrink: how far a module's own gradient lies from the whole model's."""

from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.models.architecture import assemble
from fade_flower.core.training.attacks import pgd

SAMPLES = 500


class Gap(NamedTuple):
    distance: float
    """The L2 norm of the difference."""
    relative: float
    """The same, over the norm of the whole model's gradient."""
    cosine: float


def gap_between(module: nn.Module, head: nn.Module, rest: nn.Module, x: Tensor, y: Tensor) -> Gap:
    """Both gradients are of the module's weights, on the same inputs."""

    def gradient(top: nn.Module) -> Tensor:
        loss = F.cross_entropy(top(module(x)), y)
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights)])

    weights = list(module.parameters())
    own, whole = gradient(head), gradient(rest)
    distance = (own - whole).norm()
    cosine = F.cosine_similarity(own, whole, dim=0)
    return Gap(distance.item(), (distance / whole.norm()).item(), cosine.item())


def gap_of(folder: RunFolder) -> Gap:
    """Of a run's first module, at its end: the mean over batches of attacked validation images."""
    settings = folder.read_settings()
    experiment, tensors = RunExperiment(settings), folder.read_tensors(folder.checkpoint)
    first, device = experiment.plans[-1].modules[0], experiment.device
    own = assemble(experiment.costs.parts(first), tensors).to(device).eval()
    rest = assemble(experiment.architecture.layers[first.stop :], tensors).to(device).eval()
    attack = experiment.recipe(settings, settings.num_server_rounds, first).attack
    assert experiment.data
    images, gaps = experiment.data.validation.sample(SAMPLES), []
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    for seed, rows in enumerate(torch.split(order, settings.batch_size)):
        batch = images[rows.numpy()]
        labels = torch.from_numpy(batch.labels).to(device)
        attacked = pgd(own, batch.inputs(device), labels, attack, seed=seed)
        gaps.append(gap_between(own[:-1], own[-1], rest, attacked, labels))
    return Gap(*map(fmean, zip(*gaps, strict=True)))
