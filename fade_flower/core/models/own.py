"""A user's own model, named as `package.module:function`."""

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import nn

from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.checkpointing import avoid_reentrant_checkpoints
from fade_flower.core.options.own_code import import_own, with_place
from fade_flower.errors import FadeError

BUFFER_TYPES = {
    *(torch.float16, torch.float32, torch.float64),
    *(torch.int32, torch.int64, torch.uint8, torch.bool),
}
HOW_TO_WRITE = """\
Write a function that returns an nn.Sequential, a list of layers or any other nn.Module, such as:

    def build(channels, classes):
        return [nn.Conv2d(channels, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
                nn.Linear(16, classes)]

Each item takes one tensor and gives one, and the last gives the logits. Keep every tensor in a
parameter or a buffer (register_buffer): that goes for constants too, such as the mean and std
that torchvision's Normalize would make."""


def cannot_cut(model: str, reason: str) -> FadeError:
    return FadeError(f"model: {model} cannot be cut into modules: {reason}.\n{HOW_TO_WRITE}")


def own_function(model: str, options: dict[str, Any]) -> Callable[[DataSpec, str], nn.Module]:
    """Return a function that builds the user's model, which may be any module.

    A plain nn.Sequential, which a list becomes, has been checked.
    """
    function = import_own("model", model, "function")
    if isinstance(function, nn.Module):
        raise cannot_cut(model, "it is a model, not a function that makes one")
    avoid_reentrant_checkpoints()

    def build(spec: DataSpec, norm: str) -> nn.Module:
        offered, given = _offered(spec, norm), arguments_for(function, spec, norm)
        for name in given.keys() & options.keys():
            raise FadeError(f"model-options: the data or another setting decides {name}.")
        try:
            built = _as_module(model, function(**given, **options))
            return _checked(model, built, spec) if is_plain_sequential(built) else built
        except FadeError:
            raise
        except Exception as error:
            raise FadeError(
                f"model: {model} failed: {with_place(error, function.__module__)}\n"
                f"It may take any of these arguments: {', '.join(offered)}, and model-options."
            ) from None

    return build


def _offered(spec: DataSpec, norm: str) -> dict[str, object]:
    count = len(spec.classes)
    offered = {"channels": spec.shape[0], "image_size": spec.shape[1:], "norm": norm}
    return offered | {"classes": count, "num_classes": count, "in_channels": spec.shape[0]}


def arguments_for(function: Callable[..., object], spec: DataSpec, norm: str) -> dict[str, object]:
    wanted = {*inspect.signature(function).parameters}
    if function.__module__.startswith(("torchvision.", "timm.")):
        wanted.add("num_classes")  # Theirs take it among their other keywords.
    return {name: value for name, value in _offered(spec, norm).items() if name in wanted}


def is_plain_sequential(module: nn.Module) -> TypeGuard[nn.Sequential]:
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward


def _as_module(model: str, built: object) -> nn.Module:
    if isinstance(built, list | tuple | nn.ModuleList):
        if strays := [item for item in built if not isinstance(item, nn.Module)]:
            raise cannot_cut(model, f"its list holds a {type(strays[0]).__name__}")
        return nn.Sequential(*built)
    if not isinstance(built, nn.Module):
        raise cannot_cut(model, f"it gives a {type(built).__name__}, not a module")
    return built


def _checked(model: str, built: nn.Sequential, spec: DataSpec) -> nn.Sequential:
    if not any(weights.requires_grad for weights in built.parameters()):
        raise cannot_cut(model, "it has no weights to train")
    if isinstance(list(built.modules())[-1], nn.Softmax):
        raise cannot_cut(model, "it ends in a Softmax, which hides gradients from the attack")
    if any(map(nn.parameter.is_lazy, built.parameters())):
        built.eval()(torch.zeros(2, *spec.shape))
    uses = Counter(id(weights) for _, weights in built.named_parameters(remove_duplicate=False))
    if max(uses.values()) > 1:
        raise cannot_cut(model, "two of its parts share weights")
    for path, module in built.named_modules():
        if loose := [name for name, value in vars(module).items() if torch.is_tensor(value)]:
            raise cannot_cut(model, f"{path}.{loose[0]} is neither a parameter nor a buffer")
        # A client builds layers from the tensors that it is sent, so all of them must travel.
        module._non_persistent_buffers_set.clear()
    check_state(model, built)
    return built.train()


def check_state(model: str, built: nn.Module) -> None:
    """Check that all that the model saves is fit to send and to average."""
    for path, module in built.named_modules():
        if not _has_plain_state(module):
            raise FadeError(
                f"model: the extra state of {path} ({type(module).__name__}) is not a tensor, so "
                "it cannot be sent or saved. Remove get_extra_state, or keep the value in a buffer."
            )
    saved = built.state_dict().keys()
    for name, buffer in (each for each in built.named_buffers() if each[0] in saved):
        if buffer.dtype not in BUFFER_TYPES:
            raise FadeError(
                f"model: {name} is of {buffer.dtype}, which cannot be sent. "
                "Make it float32, int64 or bool."
            )
        if not buffer.is_meta and not buffer.isfinite().all():
            raise FadeError(f"model: {name} cannot be averaged. Use -1e9 in place of -inf.")


def _has_plain_state(module: nn.Module) -> bool:
    has_extra = type(module).get_extra_state is not nn.Module.get_extra_state
    return not has_extra or torch.is_tensor(module.get_extra_state())
