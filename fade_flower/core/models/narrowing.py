"""A model with a share of every layer's channels, and where those lie in the whole model."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fade_flower.core.models.graph import Graph
from fade_flower.core.models.norms import is_batch_norm
from fade_flower.errors import FadeError

Mixer = nn.Conv2d | nn.Linear


class Width(NamedTuple):
    share: float
    widest: float = 1
    """The share that the server's model has. A narrower one scales its sums up to match."""

    def of(self, channels: int) -> int:
        return math.ceil(channels * self.share)


WHOLE = Width(1)
SHARES = [sixteenths / 16 for sixteenths in range(16, 0, -1)]


def narrow(model: nn.Module, width: Width) -> dict[str, int]:
    """Narrow a skeleton in place, all but its pixels and logits. Return each weight's `cells`."""
    steps = [(path, step) for path, step in model.named_modules() if _is_step(step)]
    mixers = [step for _, step in steps if isinstance(step, Mixer)]
    cells: dict[str, int] = {}
    previous, channels_before = None, 0
    for place, (path, step) in enumerate(steps):
        if is_batch_norm(step):
            step.num_features = width.of(step.num_features)
            _resize(step, step.num_features)
        elif isinstance(step, Mixer) and getattr(step, "groups", 1) == 1:
            outputs, inputs = step.weight.shape[:2]
            is_flattened = isinstance(previous, nn.Conv2d) and isinstance(step, nn.Linear)
            channels = channels_before if is_flattened else inputs
            cells[f"{path}.weight"] = inputs // channels
            kept = channels if previous is None else width.of(channels)
            _resize(step, outputs if step is mixers[-1] else width.of(outputs))
            step.weight.data = step.weight.data[:, : kept * (inputs // channels)].clone()
            is_normed = any(is_batch_norm(after) for _, after in steps[place + 1 :][:1])
            if previous is not None and not is_normed:
                scale = Width(width.widest).of(channels) / kept
                step.register_forward_pre_hook(partial(_scaled, scale))
            previous, channels_before = step, outputs
        elif own := [name for name, _ in step.named_parameters(path, recurse=False)]:
            is_bare = isinstance(step, Graph) or type(step) is nn.Module
            what = f"{own[0]} is a tensor" if is_bare else f"{path} is a {type(step).__name__}"
            raise FadeError(
                f"model: {what}, whose channels cannot be taken apart. "
                "A slice works on ungrouped convolutions, linear layers and BatchNorm."
            )
    if isinstance(model, Graph) and "torch.cat" in model.calls:
        raise FadeError("model: it joins tensors with torch.cat, so its channels cannot be sliced.")
    return cells


def _is_step(module: nn.Module) -> bool:
    return not list(module.children()) or bool(list(module.parameters(recurse=False)))


def _resize(step: nn.Module, outputs: int) -> None:
    for tensor in step.state_dict(keep_vars=True).values():
        if tensor.ndim:
            tensor.data = tensor.data[:outputs].clone()
    if isinstance(step, nn.Conv2d):
        step.out_channels = outputs


def _scaled(scale: float, step: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    """Apply HeteroFL's scaler, since a sum over fewer channels would otherwise be smaller."""
    return inputs[0] * scale


def window(whole: torch.Size, part: torch.Size, cells: int, offset: int) -> tuple[Tensor, ...]:
    """Return a narrow tensor's index in the whole one: channels from `offset`, wrapping round."""
    places = []
    for size, kept, unit in zip(whole, part, (1, cells), strict=False):
        places.append((torch.arange(kept) + offset * unit * (kept < size)) % size)
    return (places[0][:, None], places[1]) if len(places) == 2 else tuple(places)
