"""Which of a model's tensors train: the `trainable` setting."""

from collections.abc import Mapping

from torch import nn

from fade_flower.core.models.lora import adapt, can_adapt
from fade_flower.core.models.norms import freeze_statistics
from fade_flower.errors import FadeError, unknown_choice


def choose_trainable(
    layers: Mapping[str, nn.Module], trainable: str, *, rank: int, classes: int
) -> None:
    """Freeze or adapt the model's layers, which are given in their order, in place."""
    if trainable == "lora":
        _add_adapters(list(layers.values()), rank, classes)
    elif trainable != "all":
        names = list(layers)
        if (first := trainable.removeprefix("from=")) not in names:
            # `layer3` stands for `layer3.0`.
            within = (name for name in names if name.startswith(f"{first}."))
            if not (first := next(within, "")):
                wrong = unknown_choice(trainable.removeprefix("from="), names)
                raise FadeError(f"trainable: the layer {wrong}.")
        for name in names[: names.index(first)]:
            freeze_statistics(layers[name].requires_grad_(False))


def classifier_of(last_layer: nn.Module, classes: int) -> list[str]:
    """Return the paths of the modules that give one output for each class."""
    mixers = (nn.Linear, nn.Conv2d)
    modules = ((path, m) for path, m in last_layer.named_modules() if isinstance(m, mixers))
    return [path for path, module in modules if len(module.weight) == classes]


def _add_adapters(layers: list[nn.Module], rank: int, classes: int) -> None:
    """Freeze the matrices, and give them adapters.

    The classifier trains whole, and so do norms and scales, which have only vectors.
    """
    last = layers[-1]
    classifier = [*map(last.get_submodule, classifier_of(last, classes))] or [*last.modules()]
    for module in (module for layer in layers for module in layer.modules()):
        own = list(module.parameters(recurse=False))
        if module not in classifier and any(weights.ndim > 1 for weights in own):
            for weights in own:
                weights.requires_grad_(False)
            if can_adapt(module):
                adapt(module, rank)
