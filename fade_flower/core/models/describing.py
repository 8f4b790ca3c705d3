"""From a skeleton to the `Tree` that describes it."""

import copy
from contextlib import suppress
from typing import Generic, TypeVar

from pydantic import JsonValue
from torch import Tensor, nn

from fade_flower.core.models.described import (
    CONSTANT,
    Blank,
    Classes,
    Constant,
    Node,
    Tree,
    allowed_classes,
    is_free,
)
from fade_flower.core.models.encoding import Encoder
from fade_flower.core.models.forwards import record_forwards
from fade_flower.core.models.program import CHANGING, Program
from fade_flower.core.models.recording import CannotCut
from fade_flower.core.models.skeletons import make_traceable

T = TypeVar("T")
# This package reads these attributes, whatever a module's class.
OF_ANY_CLASS = (*CHANGING, "track_running_stats")


class _Table(Generic[T]):
    """Holds a list in which equal items occur once."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[int, T]] = {}

    def number(self, item: T) -> int:
        return self._found.setdefault(repr(item), (len(self._found), item))[0]

    def items(self) -> tuple[T, ...]:
        return tuple(item for _, item in self._found.values())


def describe(skeleton: nn.Module, shape: tuple[int, ...], own: Classes) -> Tree:
    """Return the tree of a model that takes samples of this shape. Its root is a bare module."""
    return _Describer(skeleton, own).tree(shape)


class _Describer:
    def __init__(self, root: nn.Module, own: Classes) -> None:
        self.root, self.classes = root, set(allowed_classes(own).values())
        self.nodes, self.programs = _Table[Node](), _Table[Program]()
        self.constants = _Table[Constant]()
        self.recorded: dict[nn.Module, list[Program]] = {}

    def tree(self, shape: tuple[int, ...]) -> Tree:
        traced = make_traceable(copy.deepcopy(self.root))
        twins = dict(zip(traced.modules(), self.root.modules(), strict=True))
        wanted = {each for each in twins if each is not traced and self._has_own_forward(each)}
        found = record_forwards(traced, wanted, shape, self._keep)
        self.recorded = {twins[module]: programs for module, programs in found.items()}
        self.nodes.number(Node("Module", "", {}, *self._contents(self.root), (), ()))
        return Tree(self.nodes.items(), self.programs.items(), self.constants.items())

    def _keep(self, tensor: Tensor) -> int:
        return self.constants.number(Constant.of(tensor))

    def _base(self, module: nn.Module) -> type[nn.Module]:
        return next(each for each in type(module).__mro__ if each in self.classes)

    def _has_own_forward(self, module: nn.Module) -> bool:
        return getattr(module.forward, "__func__", None) is not self._base(module).forward

    def _node(self, module: nn.Module) -> int:
        base, kind, programs = self._base(module), type(module), self.recorded.get(module, [])
        if programs and getattr(module, "momentum", 0) is None:
            raise CannotCut(f"a {kind.__name__} has no momentum")
        text, known = repr(programs), range(len(self.constants.items()))
        node = Node(
            base.__name__,
            f"{kind.__module__}.{kind.__name__}" if programs or kind is not base else "",
            _attributes(module, base),
            *self._contents(module),
            tuple(map(self.programs.number, programs)),
            tuple(number for number in known if repr(CONSTANT.format(number)) in text),
        )
        return self.nodes.number(node)

    def _contents(
        self, module: nn.Module
    ) -> tuple[dict[str, Blank | int | None], dict[str, int | None]]:
        tensors: dict[str, Blank | int | None] = {}
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None:
                tensors[name] = None
            elif name in module._non_persistent_buffers_set:
                tensors[name] = self._keep(tensor)
            elif name in module._buffers:
                tensors[name] = "buffer", str(tensor.dtype), tuple(tensor.shape)
            else:
                form = str(tensor.dtype), tuple(tensor.shape)
                tensors[name] = ("trainable", *form) if tensor.requires_grad else ("frozen", *form)
        children = module._modules.items()
        return tensors, {n: None if child is None else self._node(child) for n, child in children}


def _attributes(module: nn.Module, base: type[nn.Module]) -> dict[str, JsonValue]:
    """Return the plain values that the code of torch, or of this package, may read."""
    found = {}
    for name, value in vars(module).items():
        if is_free(name, base) and (base is not nn.Module or name in OF_ANY_CLASS):
            with suppress(TypeError):
                found[name] = _Plain().encoded(value)
    return found


class _Plain(Encoder):
    """Encodes values that hold no tensor, and so no size of a batch either."""

    def __init__(self) -> None:
        self.numbers, self.paths = {}, {}

    def encoded(self, argument: object) -> JsonValue:
        return argument if isinstance(argument, int) else super().encoded(argument)
