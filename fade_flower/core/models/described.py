"""A library's model as data, from which a device makes its skeleton with torch alone.

A module of torch's own is its class, its attributes and the shapes of its tensors. Any other is a
subclass of its nearest class in torch.nn, and runs a recorded program in place of its code.
"""

import math
import zlib
from base64 import b64decode, b64encode
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Annotated, Any, ClassVar, Literal, Self, cast

import torch
from pydantic import Field, JsonValue
from torch import Tensor, nn

from fade_flower.core.models.program import NAMED, Program, plain_value, tensors_in
from fade_flower.errors import FadeError

MAX_MODULES, MAX_CONSTANT_BYTES = 20_000, 2**27
CONSTANT = "constant@{}"

Number = Annotated[int, Field(ge=0, lt=2**31)]
Shape = Annotated[tuple[Number, ...], Field(max_length=8)]
Name = Annotated[str, Field(max_length=200, pattern=r"^[^.]+$")]
Classes = tuple[type[nn.Module], ...]


def allowed_classes(own: Classes) -> dict[str, type[nn.Module]]:
    """Return torch's layers and this package's `own`, by name. None reaches a file or a network."""
    names = (name for name in nn.modules.__all__ if not name.startswith(("Lazy", "Sync")))
    return {each.__name__: each for each in (*(getattr(nn, name) for name in names), *own)}


def is_free(name: str, base: type[nn.Module]) -> bool:
    """Return whether an attribute of this name replaces no method, and none of torch's tables."""
    return not (name.startswith("__") or hasattr(base, name) or name in _tables())


@cache
def _tables() -> frozenset[str]:
    return frozenset(vars(nn.Module()))


class Recorded(nn.Module):
    """Runs a module's recorded programs.

    It takes the tensors among its arguments, and all else about them is part of its programs.
    """

    programs: ClassVar[tuple[Program, ...]]
    """The first program is for eval mode, and the last for training."""

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        are_plain = not keywords and all(isinstance(each, Tensor) for each in arguments)
        inputs = arguments if are_plain else tensors_in((arguments, keywords))
        return self.programs[-1 if self.training else 0].run(self, *inputs)


@dataclass(frozen=True)
class Constant:
    """Holds a tensor that is not saved with the weights, such as a mask."""

    dtype: str
    shape: Shape
    packed: str

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        content = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return cls(
            str(tensor.dtype), tuple(tensor.shape), b64encode(zlib.compress(content)).decode()
        )

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * int(NAMED[self.dtype].itemsize)

    def tensor(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=NAMED[self.dtype])
        if self.bytes:  # To zlib, a limit of 0 is none.
            content = zlib.decompressobj().decompress(b64decode(self.packed), self.bytes)
            tensor.view(-1).view(torch.uint8).numpy().data[:] = content
        return tensor


Blank = tuple[Literal["trainable", "frozen", "buffer"], str, Shape]
"""The role, type and shape of a tensor that is saved."""


@dataclass(frozen=True)
class Node:
    """Describes one module, or several that are alike.

    Its numbers are places in the lists of its `Tree`.
    """

    base: str
    subclass: Annotated[str, Field(max_length=400, pattern=r"^([A-Za-z0-9_.]+\.[A-Za-z0-9_]+)?$")]
    """The full name of its class, unless that is `base`. Fast paths tell modules apart by it."""
    attributes: dict[Name, JsonValue]
    tensors: dict[Name, Blank | Number | None]
    """A number is that of a constant."""
    children: dict[Name, Number | None]
    programs: tuple[Number, ...]
    """There are none if `base` has its forward."""
    cached: tuple[Number, ...]
    """The constants that its programs read, and that its class kept outside any module."""


@dataclass(frozen=True)
class Tree:
    nodes: Annotated[tuple[Node, ...], Field(min_length=1, max_length=MAX_MODULES)]
    """Children come before their parents, and the root is last."""
    programs: tuple[Program, ...]
    constants: tuple[Constant, ...]

    def skeleton(self, own: Classes = ()) -> nn.Module:
        """Return the model, with all that is saved on the meta device."""
        try:
            self._check_sizes()
            allowed = allowed_classes(own)
            classes = [self._class_of(node, allowed[node.base]) for node in self.nodes]
            return self._module(len(self.nodes) - 1, classes)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError, zlib.error) as e:
            raise FadeError(f"The server's description of the model is wrong: {e!r:.200}") from None

    def _check_sizes(self) -> None:
        sizes, modules, constants = (
            [each.bytes for each in self.constants],
            list[int](),
            list[int](),
        )
        for node in self.nodes:
            children = [number for number in node.children.values() if number is not None]
            own = sum(sizes[each] for each in node.tensors.values() if isinstance(each, int))
            entries = len(node.attributes) + len(node.tensors) + len(node.children)
            modules.append(1 + entries // 32 + sum(modules[number] for number in children))
            constants.append(own + sum(constants[number] for number in children))
            if modules[-1] > MAX_MODULES:
                raise ValueError(f"it has over {MAX_MODULES:,} modules")
        if max(sum(sizes), constants[-1]) > MAX_CONSTANT_BYTES:
            raise ValueError(f"its constants take over {MAX_CONSTANT_BYTES:,} bytes")

    @cached_property
    def _tensors(self) -> list[Tensor]:
        return [constant.tensor() for constant in self.constants]

    def _class_of(self, node: Node, base: type[nn.Module]) -> type[nn.Module]:
        if not node.subclass:
            return base
        home, _, name = node.subclass.rpartition(".")
        members: dict[str, object] = {CONSTANT.format(n): self._tensors[n] for n in node.cached}
        members |= {"__module__": home, "programs": tuple(self.programs[n] for n in node.programs)}
        return type(name, (Recorded, base) if node.programs else (base,), members)

    def _module(self, number: int, classes: list[type[nn.Module]]) -> nn.Module:
        node, kind = self.nodes[number], classes[number]
        for name in (name for name in node.attributes if not is_free(name, kind)):
            raise ValueError(f"{name} is no attribute to set")
        state = vars(nn.Module()) | {n: plain_value(v) for n, v in node.attributes.items()}
        for name, child in node.children.items():
            state["_modules"][name] = None if child is None else self._module(child, classes)
        for name, entry in node.tensors.items():
            if entry is None:
                state["_parameters"][name] = None
            elif isinstance(entry, int):
                state["_buffers"][name] = self._tensors[entry].clone()
                state["_non_persistent_buffers_set"].add(name)
            else:
                role, dtype, shape = entry
                blank = torch.empty(shape, dtype=NAMED[dtype], device="meta")
                if role == "buffer":
                    state["_buffers"][name] = blank
                else:
                    state["_parameters"][name] = nn.Parameter(blank, role == "trainable")
        module: Any = object.__new__(kind)
        module.__setstate__(state)  # This adds what a later torch needs and an earlier one lacks.
        return cast(nn.Module, module)
