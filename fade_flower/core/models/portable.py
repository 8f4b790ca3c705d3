"""A blueprint that needs no model library, once it is shown to give the very same bits.

timm's EfficientViT is a model whose description does not. A job then imports the library, which
takes time and memory beyond its plan. Simulations and run folders always keep the library's own
modules.
"""

import logging
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fade_flower.core.models.describing import describe
from fade_flower.core.models.narrowing import Width
from fade_flower.core.models.norms import is_batch_norm
from fade_flower.core.models.recording import CannotCut
from fade_flower.core.seeds import seeded_torch
from fade_flower.errors import FadeError

if TYPE_CHECKING:
    from fade_flower.core.models.architecture import Architecture, Part

log = logging.getLogger(__name__)


class Trial(NamedTuple):
    """Describes one way in which a job may run a layer. None has the batch that was recorded."""

    name: str
    batch: int
    training: bool = False
    bfloat16: bool = False
    channels_last: bool = False


TRIALS = (
    Trial("in eval mode", 1),
    Trial("in training", 2, training=True, channels_last=True),
    Trial("in bfloat16", 1, bfloat16=True, channels_last=True),
)


def portable_blueprint(architecture: "Architecture") -> str:
    """Return the blueprint with a description of the modules, or without if that fails."""
    backbone = architecture.backbone
    assert backbone.blueprint is not None
    assert backbone.library is not None
    try:
        with seeded_torch(0):
            tree = describe(backbone.skeleton(), architecture.input_shape, backbone.own_classes)
        written = replace(backbone.blueprint, tree=tree).written()
        for theirs, ours in _pairs(architecture, architecture.made_from(written)):
            _compare(theirs, ours)
    except Exception as error:  # A library's code may fail in any way while it is traced.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        log.warning(
            "Devices need %s for %s, which cannot be described in torch's own terms: %s",
            *(backbone.library.package, architecture.model, reason),
        )
        return architecture.blueprint
    return written


def _pairs(
    theirs: "Architecture", ours: "Architecture"
) -> Iterator[tuple["Architecture", "Architecture"]]:
    yield theirs, ours
    with suppress(FadeError):  # Most models cannot be narrowed.
        yield theirs.narrowed(Width(0.25)), ours.narrowed(Width(0.25))


def _compare(theirs: "Architecture", ours: "Architecture") -> None:
    """Run both layer by layer, with random weights, so that only one layer takes memory."""
    random = torch.Generator().manual_seed(0)
    # The code of transformers may call `view`, so no job gives it another layout.
    is_usual = theirs.model.startswith("hf:")
    trials = [each._replace(channels_last=False) if is_usual else each for each in TRIALS]
    features = [torch.empty(trial.batch, *theirs.other_input_shape) for trial in trials]
    for layer, twin in zip(theirs.layers, ours.layers, strict=True):
        if _outline(layer) != _outline(twin):
            raise CannotCut(f"{layer.name} has other tensors")
        tensors = {name: _filled(blank, random) for name, blank in layer.blanks.items()}
        for at, trial in enumerate(trials):
            inputs = torch.empty_like(features[at]).normal_(generator=random)
            expected, found = (_results(each, tensors, inputs, trial) for each in (layer, twin))
            for one, other in zip(expected, found, strict=True):
                if (one.dtype, one.stride()) != (other.dtype, other.stride()) or not one.equal(
                    other
                ):
                    raise CannotCut(f"{layer.name} differs {trial.name}")
            features[at] = expected[0]


def _outline(layer: "Part") -> object:
    blanks = [(name, blank.shape, blank.dtype) for name, blank in layer.blanks.items()]
    return layer.name, blanks, layer.trainable, layer.frozen, layer.norms, layer.classifier


def _filled(blank: Tensor, random: torch.Generator) -> Tensor:
    """Return values that suit any tensor: a vector may be a variance, and an integer an index."""
    tensor = torch.zeros(blank.shape, dtype=blank.dtype)
    if not tensor.is_floating_point():
        return tensor
    bound = (len(tensor) / max(1, tensor.numel())) ** 0.5 if tensor.ndim > 1 else 0
    return tensor.uniform_(*((-bound, bound) if bound else (0.5, 1.5)), generator=random)


def _results(
    layer: "Part", tensors: dict[str, Tensor], inputs: Tensor, trial: Trial
) -> list[Tensor]:
    """Return the outputs, then in training the gradients, and then the buffers."""
    own = tensors | {name: tensors[name].clone() for name in layer.buffers}
    model = layer.holding(own).train(trial.training)
    for norm in filter(is_batch_norm, model.modules()):
        norm.momentum = 0.3
    if trial.channels_last and inputs.ndim == 4:
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    inputs = inputs.clone().requires_grad_(trial.training)
    lowered = torch.autocast("cpu", torch.bfloat16) if trial.bfloat16 else nullcontext()
    with seeded_torch(0), torch.set_grad_enabled(trial.training), lowered:
        outputs = model(inputs.clone())
        if outputs.requires_grad:
            outputs.backward(torch.rand_like(outputs))
    gradients = (each.grad for each in (inputs, *model.parameters()) if each.grad is not None)
    return [outputs.detach(), *gradients, *(b.contiguous() for b in model.buffers())]
