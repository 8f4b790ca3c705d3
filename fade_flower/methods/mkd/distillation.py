"""The server's round under FedMKD: one teacher from many, distillation, and alignment."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fade_flower.core.training.recipe import RoundRecipe
from fade_flower.methods.mkd import byol

DISTILLATION_SHARE, TEMPERATURE = 0.9, 0.1


def integrated(student: Tensor, teachers: Tensor, *, attention: bool) -> Tensor:
    """Combine the teachers into one vector for each image, by the student's attention or the mean.

    `teachers` is (image, teacher, width).
    """
    if not attention:
        return teachers.mean(dim=1)
    scores = torch.einsum("iw,itw->it", student, teachers) / math.sqrt(student.shape[1])
    return torch.einsum("it,itw->iw", scores.softmax(dim=1), teachers)


def contrastive_loss(own: Tensor, anchors: Tensor) -> Tensor:
    """Return the contrastive loss.

    Each vector should be nearer to its anchor than to the batch's other images, by cosine.
    """
    own, anchors = F.normalize(own), F.normalize(anchors)
    similarities = (own @ own.T).diagonal_scatter((own * anchors).sum(dim=1))
    return F.cross_entropy(similarities / TEMPERATURE, torch.arange(len(own), device=own.device))


def distillation_loss(teachers: Sequence[nn.Module], *, attention: bool) -> byol.Loss:
    def loss(view: Tensor, projections: Tensor, byol_loss: Tensor) -> Tensor:
        with torch.no_grad():
            taught = torch.stack([teacher(view) for teacher in teachers], dim=1)
            anchors = integrated(projections, taught, attention=attention)
        return byol_loss.lerp(contrastive_loss(projections, anchors), DISTILLATION_SHARE)

    return loss


def align(
    encoders: Sequence[nn.Module], anchor: nn.Module, views: Iterable[Tensor], recipe: RoundRecipe
) -> None:
    """Train each client's encoder towards the server's."""
    optimiser = byol.optimiser_for(encoders, recipe)
    for view in views:
        with torch.no_grad():
            anchors = anchor(view)
        for encoder in encoders:
            torch.autograd.backward(contrastive_loss(encoder(view), anchors))
        optimiser.step(recipe.learning_rate)
