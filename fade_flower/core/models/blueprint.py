"""Any nn.Module as a backbone. The server cuts it once, and a blueprint tells everyone else how."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.comparing import check_caches, compare
from fade_flower.core.models.cutting import cut
from fade_flower.core.models.described import Tree
from fade_flower.core.models.graph import Graph
from fade_flower.core.models.libraries import Description, Weights
from fade_flower.core.models.own import check_state
from fade_flower.core.models.pretrained import load_into
from fade_flower.core.models.program import Layer, functions
from fade_flower.core.models.recording import CannotCut, explained
from fade_flower.core.models.skeletons import (
    clear_meta_caches,
    constants_of,
    make_traceable,
    skeleton_of,
)
from fade_flower.core.models.trainable import classifier_of
from fade_flower.core.seeds import seeded_torch
from fade_flower.errors import FadeError

BLUEPRINT = "blueprint.json"


@dataclass(frozen=True)
class Blueprint:
    """Holds all that is needed to make the layers again, with no hub and no run of the model."""

    description: Description
    size: tuple[int, ...]
    """The height and width of the images. The steps may hold it."""
    layers: tuple[Layer, ...]
    unused: tuple[str, ...]
    """Tensors that no step reads. The last layer keeps them, frozen."""
    tree: Tree | None = None
    """This describes the model's modules, so that a device need not have their library."""

    def written(self) -> str:
        return _adapter().dump_json(self, exclude=None if self.tree else {"tree"}).decode()

    @classmethod
    def read(cls, text: str) -> "Blueprint":
        try:
            return _adapter().validate_json(text)
        except ValidationError as error:
            raise FadeError(
                f"{BLUEPRINT} is damaged: {error.errors()[0]['msg']}. "
                "Restore it, or delete it to have the model cut again."
            ) from None


@cache
def _adapter() -> TypeAdapter[Blueprint]:
    return TypeAdapter(Blueprint)


def prepare_to_read() -> None:
    """Make the tables for reading a blueprint now, so that forked processes share them."""
    _adapter()
    functions()


def blueprint_in(run_folder: str | Path) -> str:
    """Return a run's blueprint as it was written, or "" if there is none."""
    path = Path(run_folder, BLUEPRINT)
    return path.read_text("utf-8", "replace") if path.exists() else ""


def logits_in(output: object) -> Tensor:
    """Return a model's logits, which transformers' models give among other things."""
    logits = output.get("logits") if isinstance(output, dict) else output
    if not isinstance(logits := getattr(logits, "logits", logits), Tensor):
        raise TypeError(f"it gives a {type(output).__name__}, not one tensor")
    return logits


@dataclass(frozen=True)
class Whole:
    """Holds a model as its library, or a user's function, makes it."""

    name: str
    spec: DataSpec
    description: Description
    create: Callable[[], nn.Module]

    def blueprint(self) -> Blueprint:
        if (wanted := len(self.description.mean)) and self.spec.shape[0] not in (1, wanted):
            raise FadeError(
                f"channels: {self.name} takes {wanted}, but the images have {self.spec.shape[0]}."
            )
        model = make_traceable(skeleton_of(self._with_constants))
        self._fill_caches(model)
        with self._refusing():
            *layers, last = cut(model, self._logits, self.spec.shape)
            graph = Graph((layer, model) for layer in (*layers, last))
            held = Counter(map(id, graph.state_dict(keep_vars=True).values()))
            names = {id(tensor): name for name, tensor in model.state_dict(keep_vars=True).items()}
            for number in (number for number, count in held.items() if count > 1):
                raise CannotCut(f"two of its parts share weights, {names[number]}")
        unused = tuple(name for number, name in names.items() if number not in held)
        last = replace(last, holds=unused + last.holds)
        return Blueprint(self.description, self.spec.shape[1:], (*layers, last), unused)

    def skeleton(self, blueprint: Blueprint) -> Graph:
        model = blueprint.tree.skeleton() if blueprint.tree else skeleton_of(self._with_constants)
        return self._graph(model, blueprint)

    def build(self, blueprint: Blueprint, weights: Weights | None) -> Graph:
        """Build the cut model with fresh weights or these, and check it against the uncut one."""
        model = self._with_constants()
        graph = self._graph(model, blueprint)
        if self.description.config:  # A library's, whose classifier may start as all zeros.
            fresh = classifier_of(graph[-1], len(self.spec.classes))
            for path in fresh:
                model.get_submodule(path).reset_parameters()  # type: ignore[operator]
            if weights:
                load_into(model, weights, fresh, self.spec.shape[1:])
        with self._refusing():
            made_again = constants_of(self.skeleton(blueprint))
            for name, constant in constants_of(graph).items():
                if not constant.equal(made_again[name]):
                    raise CannotCut(f"{name} is random or learnt, but is not in its state_dict")
            compare(model, self._logits, graph, self.spec.shape)
        return graph.train()

    def uncut(self) -> nn.Module:
        """Return the model with fresh weights, after its skeleton has been made and traced."""
        clear_meta_caches()
        with self._refusing():
            check_caches(model := self.create(), self.spec.shape)
        return model

    def _fill_caches(self, skeleton: nn.Module) -> None:
        """Run the model once, so that it caches real tensors, such as BEiT's index of positions.

        Recording makes every new tensor on the meta device, and a cache would keep it so.
        """
        with suppress(Exception), seeded_torch(0):  # Recording explains any fault.
            pixels = torch.empty(2, *self.spec.shape, device="meta")
            self._logits(copy.deepcopy(skeleton), pixels)

    def _with_constants(self) -> nn.Module:
        model = self.create()
        for module in model.modules():
            for name, value in list(vars(module).items()):
                if torch.is_tensor(value):  # As a buffer, it moves to a GPU with the rest.
                    delattr(module, name)
                    module.register_buffer(name, value.detach(), persistent=False)
        for name in ("mean", "std") if self.description.mean else ():
            values = torch.tensor(getattr(self.description, name), dtype=torch.get_default_dtype())
            model.register_buffer(f"pixel_{name}", values.view(-1, 1, 1), persistent=False)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            self._size_lazy_modules(model)
        check_state(self.name, model)
        return model.train()

    def _size_lazy_modules(self, model: nn.Module) -> None:
        try:
            self._logits(model.eval(), torch.zeros(2, *self.spec.shape))
        except Exception as error:
            raise FadeError(f"model: {self.name} {explained(error, self.spec.shape, 2)}.") from None

    def _logits(self, model: nn.Module, pixels: Tensor) -> Tensor:
        if self.description.is_bgr:
            pixels = pixels.flip(1)
        if self.description.mean:  # This also spreads a grey image over the model's channels.
            pixels = (pixels - model.pixel_mean).div_(model.pixel_std)  # type: ignore[operator,arg-type]
        return logits_in(model(pixels))

    def _graph(self, model: nn.Module, blueprint: Blueprint) -> Graph:
        try:
            graph = Graph((layer, model) for layer in blueprint.layers)
        except KeyError as error:
            raise FadeError(
                f"model: {self.name} has no {error} here, as it had where the run began. "
                "Use the same code, and the same version of its library."
            ) from None
        for name, weights in graph.named_parameters():
            weights.requires_grad &= name not in blueprint.unused
        return graph

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except CannotCut as error:
            raise FadeError(f"model: {self.name} cannot be cut into modules: {error}.") from None
