"""A model as a list of layers without weights, from which any part can be built alone."""

import copy
import json
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar, cast

import torch
from torch import nn

from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.backbones import PLAIN, Backbone, Choices
from fade_flower.core.models.cloning import clone, is_clonable
from fade_flower.core.models.graph import Graph, joined
from fade_flower.core.models.heads import build_head, classifier_in
from fade_flower.core.models.narrowing import WHOLE, Width, narrow
from fade_flower.core.models.norms import FrozenStatistics, freeze_statistics, is_batch_norm
from fade_flower.core.models.skeletons import constants_of, make_traceable
from fade_flower.core.models.trainable import choose_trainable
from fade_flower.errors import FadeError

T = TypeVar("T")
Tensors = dict[str, torch.Tensor]
META = torch.device("meta")
MAX_LAYERS = 128
# A checkpoint holds the strategy's state under the first prefix. Tensors under the second take
# the place of their namesakes in the model that is tested and saved, but not in training.
SERVER_STATE, MODEL_ONLY = "server@", "server@model/"
# The state of `keep`, and within it the model that takes the place of the last in the same way.
KEPT, KEPT_MODEL = "server@keep/", "server@keep/model/"


class Span(NamedTuple):
    """Names a module: the layers from `start` up to, but without, `stop`."""

    start: int
    stop: int


@dataclass(frozen=True)
class Part:
    """A part is a layer or a head: the unit that is sent, trained and averaged whole.

    Each of its tensors is trainable, frozen or a buffer. Only trainable ones are optimised and
    noised. Frozen ones are never uploaded, and are sent and saved once, under their hash.
    """

    name: str
    skeleton: nn.Sequential
    """Its tensors are on the meta device, but for constants, and named as in the whole model."""

    @property
    def is_head(self) -> bool:
        return self.name.startswith(head_name(""))

    @cached_property
    def blanks(self) -> Tensors:
        """Return the names, shapes and types of the tensors that this part owns."""
        return dict(self.skeleton.state_dict())

    @cached_property
    def bytes(self) -> int:
        return sum(blank.nbytes for blank in self.blanks.values())

    @cached_property
    def largest(self) -> int:
        return max(blank.nbytes for blank in self.blanks.values())

    @cached_property
    def parameters(self) -> int:
        """Return the number of parameters, without data that only travels as a frozen weight."""
        return sum(each.numel() for each in self.skeleton.parameters() if each.is_floating_point())

    @cached_property
    def trainable(self) -> frozenset[str]:
        """Return the names of the weights that train.

        Beside the `frozen` ones, the rest are buffers.
        """
        return frozenset(n for n, each in self.skeleton.named_parameters() if each.requires_grad)

    @cached_property
    def frozen(self) -> frozenset[str]:
        """Return the names of the other weights, and of the statistics that no longer move."""
        weights = frozenset(name for name, _ in self.skeleton.named_parameters())
        return (
            weights | self._owned_by(lambda m: isinstance(m, FrozenStatistics))
        ) - self.trainable

    @cached_property
    def matrices(self) -> frozenset[str]:
        """Return the names of the weights of more than one dimension, nearly all its bytes."""
        return frozenset(n for n, each in self.skeleton.named_parameters() if each.ndim > 1)

    @cached_property
    def matrix_bytes(self) -> int:
        return sum(self.blanks[name].nbytes for name in self.matrices)

    @cached_property
    def frozen_matrix_bytes(self) -> int:
        return sum(self.blanks[name].nbytes for name in self.matrices - self.trainable)

    @cached_property
    def trainable_matrix_bytes(self) -> int:
        return self.matrix_bytes - self.frozen_matrix_bytes

    @cached_property
    def largest_matrix(self) -> int:
        return max((self.blanks[name].nbytes for name in self.matrices), default=0)

    @cached_property
    def buffers(self) -> frozenset[str]:
        return frozenset(self.blanks) - self.trainable - self.frozen

    @cached_property
    def trainable_parameters(self) -> int:
        return sum(self.blanks[name].numel() for name in self.trainable)

    @cached_property
    def changing_bytes(self) -> int:
        return self.bytes - sum(self.blanks[name].nbytes for name in self.frozen)

    @cached_property
    def norms(self) -> frozenset[str]:
        """Return the names of all BatchNorm's tensors."""
        return self._owned_by(is_batch_norm)

    def _owned_by(self, is_kind: Callable[[nn.Module], bool]) -> frozenset[str]:
        paths = {path for path, module in self.skeleton.named_modules() if is_kind(module)}
        return frozenset(name for name in self.blanks if name.rpartition(".")[0] in paths)

    @cached_property
    def classifier(self) -> frozenset[str]:
        """Return the names of the tensors that give the logits, if this part ends a module."""
        last = classifier_in(self.skeleton)
        return self._owned_by(lambda module: module is last)

    @cached_property
    def statistics(self) -> frozenset[str]:
        return self.norms & self.buffers

    @cached_property
    def _is_clonable(self) -> bool:
        return is_clonable(self.skeleton)

    def holding(self, tensors: Mapping[str, torch.Tensor]) -> nn.Sequential:
        """Return a working copy of the skeleton, with these tensors themselves."""
        own = {name: tensors[name] for name in self.blanks}
        if self._is_clonable and all(
            own[n].shape == blank.shape for n, blank in self.blanks.items()
        ):
            return cast(nn.Sequential, clone(self.skeleton, own))
        model = copy.deepcopy(self.skeleton)
        model.load_state_dict(own, assign=True)
        return model.to(next(iter(own.values())).device) if constants_of(model) else model

    def traceable(self) -> nn.Sequential:
        """Return a copy of the skeleton that runs without values, also in training mode."""
        return make_traceable(copy.deepcopy(self.skeleton))


def under(prefix: str, named: Mapping[str, T]) -> dict[str, T]:
    return {name.removeprefix(prefix): t for name, t in named.items() if name.startswith(prefix)}


def released(checkpoint: Mapping[str, T]) -> dict[str, T]:
    """Return the backbone and heads as others should use them."""
    trained = {name: t for name, t in checkpoint.items() if not name.startswith(SERVER_STATE)}
    return trained | under(MODEL_ONLY, checkpoint) | under(KEPT_MODEL, checkpoint)


def names_of(parts: Iterable[Part]) -> list[str]:
    return [name for part in parts for name in part.blanks]


def blanks_of(parts: Iterable[Part]) -> Tensors:
    return {name: blank for part in parts for name, blank in part.blanks.items()}


def assemble(parts: Iterable[Part], tensors: Mapping[str, torch.Tensor]) -> nn.Sequential:
    """Return a working model of these parts alone. It holds the given tensors, not copies."""
    models = [part.holding(tensors) for part in parts]
    if any(isinstance(model, Graph) for model in models):
        return joined(models)
    return nn.Sequential(OrderedDict(child for model in models for child in _children(model)))


def _children(model: nn.Sequential) -> list[tuple[str, nn.Module]]:
    """Return the model's children, with their names.

    Unlike `named_children`, this repeats a child that is used twice, such as one ReLU.
    """
    return list(zip(model._modules, model, strict=True))


def _layers(skeleton: nn.Sequential, starts: Sequence[str]) -> tuple[Part, ...]:
    """Divide the skeleton into layers.

    A layer starts at each child with weights, and takes the norms and such after it.

    A stored run keeps its own `starts`, if the model still has those children.
    """
    if isinstance(skeleton, Graph):
        return tuple(Part(layer.name, layer) for layer in skeleton)
    groups: list[OrderedDict[str, nn.Module]] = [OrderedDict()]
    names: list[str] = []
    is_stored = bool(starts) and skeleton._modules.keys() >= set(starts)
    for name, child in _children(skeleton):
        is_norm = all(weights.ndim <= 1 for weights in child.parameters())
        is_start = any(True for _ in child.parameters()) and not (is_norm and names)
        if name in starts if is_stored else is_start:
            groups += [OrderedDict()] if names else []
            names.append(name)
        groups[-1][name] = child
    return tuple(Part(name, nn.Sequential(g)) for name, g in zip(names, groups, strict=True))


def head_name(cut: str) -> str:
    return f"head@{cut}".replace(".", "_")  # A child's name can hold no dot.


class Architecture:
    backbone_kind = Backbone
    has_plain_inputs = True
    """Its layers take what a user would give the model, and not a form of this package's own."""

    def __init__(
        self,
        model: str,
        spec: DataSpec,
        norm: str,
        width: Width = WHOLE,
        *,
        choices: Choices = PLAIN,
        blueprint: str = "",
    ) -> None:
        self.model, self.spec, self.norm, self.width = model, spec, norm, width
        self.choices = choices
        self._starts: list[str] = json.loads(blueprint) if blueprint.startswith("[") else []
        self.backbone = self.backbone_kind(
            model, spec, norm, choices, blueprint * (not self._starts)
        )
        self.blueprint = self.backbone.blueprint.written() if self.backbone.blueprint else blueprint
        """What others need to make these layers. For a plain nn.Sequential, see `layout_in`."""
        self._narrowed = {width: self}
        self._heads: dict[tuple[int, tuple[int, ...]], Part] = {}
        skeleton = self.backbone.skeleton()
        self.cells = {} if width == WHOLE else narrow(skeleton, width)
        """This says how many of each narrowed weight's inputs belong to one channel."""
        self.layers = self._with_choices(skeleton)
        if len(self.layers) > MAX_LAYERS:
            raise FadeError(
                f"model: {model} has {len(self.layers)} layers, over the limit of {MAX_LAYERS}. "
                "Put neighbours together in an nn.Sequential, which counts as one."
            )

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Return the shape of the largest sample."""
        return self.spec.shape

    @property
    def other_input_shape(self) -> tuple[int, ...]:
        """Return the shape of a smaller sample, if samples differ in size."""
        return self.input_shape

    @cached_property
    def portable_blueprint(self) -> str:
        """Return the blueprint for devices, from which torch alone makes the same layers.

        It is the plain one if the model has no library, or cannot be described.
        """
        if self.backbone.library is None:
            return self.blueprint
        from fade_flower.core.models.portable import portable_blueprint  # No device needs it.

        return portable_blueprint(self)

    @property
    def device_libraries(self) -> list[str]:
        """Return the packages beside torch that a device imports for this model."""
        library = self.backbone.library
        return [library.package] if library and self.portable_blueprint == self.blueprint else []

    def made_from(self, blueprint: str, width: Width = WHOLE) -> "Architecture":
        given = self.model, self.spec, self.norm, width
        return type(self)(*given, choices=self.choices, blueprint=blueprint)

    @cached_property
    def has_batch_norm(self) -> bool:
        """Return whether a sample's output in training depends on the others in its batch."""
        return any(is_batch_norm(m) for layer in self.layers for m in layer.skeleton.modules())

    def trains(self, span: Span) -> bool:
        """Return whether any of these layers has a weight that trains."""
        return any(layer.trainable for layer in self.layers[span.start : span.stop])

    def narrowed(self, width: Width) -> "Architecture":
        if width not in self._narrowed:
            if self.choices.trainable != "all":
                raise FadeError("trainable: a slice of the channels trains whole. Choose 'all'.")
            self._narrowed[width] = self.made_from(self.blueprint, width)
        return self._narrowed[width]

    def build(self) -> nn.Sequential:
        """Build the whole backbone, with fresh or pretrained weights. A client never does this."""
        self._with_choices(model := self.backbone.build())
        return model

    def _with_choices(self, model: nn.Sequential) -> tuple[Part, ...]:
        """Freeze and adapt the model in place, and return its layers."""
        layers, choices = _layers(model, self._starts), self.choices
        named, classes = {layer.name: layer.skeleton for layer in layers}, len(self.spec.classes)
        choose_trainable(named, choices.trainable, rank=choices.lora_rank, classes=classes)
        if choices.frozen_statistics:
            freeze_statistics(model)
        for norm in filter(is_batch_norm, model.modules()) if choices.create else ():
            if {each.requires_grad for each in norm.parameters()} == {False}:
                freeze_statistics(norm)
        return layers

    def build_head(self, stop: int, features: tuple[int, ...]) -> nn.Sequential:
        """Build the head for modules that end at `stop`, with fresh weights."""
        return nn.Sequential(OrderedDict({head_name(self.cut_name(stop)): self.head_for(features)}))

    def head_for(self, features: tuple[int, ...]) -> nn.Module:
        return build_head(features, len(self.spec.classes), self.choices.head)

    def cut_name(self, place: int) -> str:
        """Return the name of a cut, which is that of the layer before it."""
        return self.layers[place - 1].name

    def head(self, stop: int, features: tuple[int, ...]) -> Part:
        if (key := (stop, features)) not in self._heads:
            with META:
                self._heads[key] = Part(head_name(self.cut_name(stop)), self.build_head(*key))
        return self._heads[key]

    def module(self, span: Span, features: tuple[int, ...]) -> tuple[Part, ...]:
        """Return all that a client trains: the layers and, unless they end the model, a head."""
        layers = self.layers[span.start : span.stop]
        return (
            layers if span.stop == len(self.layers) else (*layers, self.head(span.stop, features))
        )

    def label(self, span: Span) -> str:
        first, last = self.layers[span.start].name, self.layers[span.stop - 1].name
        return first if first == last else f"{first}..{last}"


def is_unchanged(tensor: torch.Tensor, known: torch.Tensor) -> bool:
    """Return whether the tensor still equals the known one.

    A round passes on the very bytes that it does not change, so this seldom reads them.
    """
    return tensor.data_ptr() == known.data_ptr() or tensor.equal(known)
