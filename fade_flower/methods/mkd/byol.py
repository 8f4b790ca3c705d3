"""BYOL (Grill et al., 2020): from one view, predict what a slow average makes of another."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fade_flower.core.models.architecture import Part, Tensors, assemble, names_of, under
from fade_flower.core.seeds import seeded_torch
from fade_flower.core.training import optimisers
from fade_flower.core.training.recipe import RoundRecipe
from fade_flower.methods.mkd.encoders import PROJECTION, two_layers

TARGET_DECAY = 0.99
PREDICTOR = "predictor/"

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""It takes a view, its projections, and BYOL's loss on those."""


def network(
    parts: Sequence[Part], tensors: Mapping[str, Tensor], device: torch.device
) -> nn.Sequential:
    """Return an encoder with its projector, on copies of the tensors."""
    copies = {name: tensors[name].to(device, copy=True) for name in names_of(parts)}
    return assemble(parts, copies).to(memory_format=torch.channels_last)


def tensors_of(model: nn.Module, prefix: str = "") -> Tensors:
    return {prefix + name: t.cpu().contiguous() for name, t in model.state_dict().items()}


def predictor_from(state: Mapping[str, Tensor], seed: int, device: torch.device) -> nn.Module:
    with seeded_torch(seed):
        predictor = two_layers(PROJECTION)
    if saved := under(PREDICTOR, state):
        predictor.load_state_dict(saved)
    return predictor.to(device)


def optimiser_for(models: Iterable[nn.Module], recipe: RoundRecipe) -> optimisers.Optimiser:
    return optimisers.optimiser_for(nn.Sequential(*models), replace(recipe, head_decay=None))


def byol_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return the squared distance between the two as unit vectors."""
    return 2 - 2 * F.cosine_similarity(predictions, targets).mean()


def train(
    online: nn.Module,
    predictor: nn.Module,
    target: nn.Module,
    pairs: Iterable[tuple[Tensor, Tensor]],
    recipe: RoundRecipe,
    seed: int,
    loss_of: Loss = lambda view, projections, byol: byol,
) -> float:
    """Train the online network on these pairs of views, and return the mean loss.

    The views take turns, so only one's activations are ever held.
    """
    optimiser, losses = optimiser_for((online, predictor), recipe), list[Tensor]()
    for first, second in pairs:
        for view, other in ((first, second), (second, first)):
            with seeded_torch(seed + len(losses), view.device):  # For a model with dropout.
                with torch.no_grad():
                    targets = target(other)
                projections = online(view)
                loss = loss_of(view, projections, byol_loss(predictor(projections), targets))
            torch.autograd.backward(loss)
            losses.append(loss.detach())
        optimiser.step(recipe.learning_rate)
        with torch.no_grad():
            for slow, quick in zip(target.parameters(), online.parameters(), strict=True):
                slow.lerp_(quick, 1 - TARGET_DECAY)
    return fmean(map(float, losses)) if losses else 0
