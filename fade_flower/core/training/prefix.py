"""The frozen layers before a module, which turn a client's images into its features."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor, nn

from fade_flower.core.data.batches import Batch
from fade_flower.core.models.architecture import Part, Tensors, assemble
from fade_flower.core.training.attacks import in_chunks
from fade_flower.core.training.fast.rewrites import channels_last, takes_channels_last
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.slices import in_slices


def frozen(part: Part, tensors: Tensors, device: torch.device, *, sliced: bool) -> nn.Module:
    """Return the part as a layer in eval mode that does not train.

    On a CPU this copies nothing: the layer reads the message's own bytes.
    """
    layer = assemble([part], tensors).to(device).eval().requires_grad_(False)
    return in_slices(layer) if sliced else layer


def frozen_model(
    parts: Sequence[Part], tensors: Tensors, device: torch.device, *, sliced: bool
) -> nn.Sequential:
    return nn.Sequential(*(frozen(part, tensors, device, sliced=sliced) for part in parts))


def all_take_channels_last(parts: Sequence[Part]) -> bool:
    return all(takes_channels_last(part.skeleton) for part in parts)


def model_to_evaluate(
    parts: Sequence[Part], tensors: Tensors, device: torch.device, *, sliced: bool
) -> nn.Sequential:
    """Return the model in the layout that its memory is planned for.

    The default layout takes more.
    """
    model = frozen_model(parts, tensors, device, sliced=sliced)
    if all_take_channels_last(parts):
        model[0].register_forward_pre_hook(lambda _, inputs: channels_last(*inputs))
    return model


def through_prefix(
    parts: Sequence[Part],
    tensors: Tensors,
    batches: Iterable[Batch],
    memory_plan: MemoryPlan,
    device: torch.device,
    values_at_once: int = 0,
) -> Iterator[Batch]:
    """Yield each batch with the prefix's features in place of its inputs.

    The prefix runs once for each batch, or for as many as have `values_at_once` between them.

    When the batches end, so does its hold on the tensors.
    """
    if not parts:
        yield from batches
        return

    def layers() -> Iterator[nn.Module]:
        return (frozen(part, tensors, device, sliced=memory_plan.sliced) for part in parts)

    held = [] if memory_plan.sliced else list(layers())
    relayout = all_take_channels_last(parts)

    def forward(features: Tensor) -> Tensor:
        features = channels_last(features) if relayout else features
        for layer in held or layers():
            features = layer(features)
        return features

    joins = values_at_once and not memory_plan.micro_batch
    joins = joins and relayout and all(map(_treats_images_apart, parts))
    for batch in (batches := iter(batches)):
        if joins and (more := values_at_once // batch.inputs.numel() - 1) > 0:
            group = [batch, *islice(batches, more)]
            features = forward(torch.cat([each.inputs for each in group])).chunk(len(group))
            yield from (b._replace(inputs=f) for b, f in zip(group, features, strict=True))
        else:
            chunks = in_chunks(batch.inputs, memory_plan.chunks)
            yield batch._replace(inputs=torch.cat([forward(chunk) for chunk in chunks]))


def _treats_images_apart(part: Part) -> bool:
    """Return whether none of torch's own layers in the part mixes the images of a batch.

    Without running statistics, a norm takes the batch's.
    """
    return all(getattr(module, "track_running_stats", True) for module in part.skeleton.modules())
