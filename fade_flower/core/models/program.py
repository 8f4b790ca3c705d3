"""What a layer does, as data: calls of the model's own modules, and of torch's functions."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from pydantic import JsonValue
from torch import Tensor, nn
from torch.overrides import get_overridable_functions, resolve_name
from torch.utils._pytree import tree_leaves

FACTORIES = (
    *(torch.tensor, torch.as_tensor, torch.zeros, torch.ones, torch.full, torch.empty, torch.eye),
    *(torch.arange, torch.linspace, torch.rand, torch.randn, torch.randint, torch.randperm),
)
# Torch's list of functions on tensors lacks these.
UNLISTED = (
    *(torch.rand_like, torch.randn_like, torch.normal, F.hardswish, F.hardsigmoid),
    *(Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_empty, Tensor.new_tensor),
    Tensor.unflatten,
)
# What a program may do with the sizes of tensors.
ARITHMETIC = tuple(f"int.__{name}__" for name in ("add", "sub", "mul", "floordiv", "mod"))
# The attributes of a module that a job may change, and that a program reads as they are then.
CHANGING = ("momentum", "num_features", "out_channels")
# These take a function to call, or hand out a tensor's raw memory.
REACH_FURTHER = re.compile(
    r"hook|storage(?!_offset)|dlpack|\.(apply_|map2?_|share_memory_|__reduce_ex__|__setstate__)$"
)
NAMED: dict[str, Any] = {
    str(each): each for each in vars(torch).values() if type(each) in (torch.dtype, torch.layout)
} | {str(each): each for each in (..., torch.contiguous_format, torch.channels_last)}


@cache
def functions() -> dict[str, Callable[..., Any]]:
    """Return all that a program may call.

    They compute on tensors, and reach no file and no code.
    """
    groups: list[Any] = [*get_overridable_functions().values(), FACTORIES, UNLISTED]
    named = {str(resolve_name(each)): each for group in groups for each in group}
    named |= {name: getattr(int, name.removeprefix("int.")) for name in ARITHMETIC}
    return {name: each for name, each in named.items() if not REACH_FURTHER.search(name)}


def tensors_in(nested: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _results_in(output: object) -> list[Tensor]:
    """Return its tensors without the sizes, such as Swin's, that TorchScript turns into tensors."""
    tensors = tensors_in(output)
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return [each for each in tensors if each.ndim or each.is_floating_point()]
    return tensors


def module_at(root: nn.Module, path: str) -> nn.Module:
    for name in filter(None, path.split(".")):
        child = root._modules[name]
        assert child is not None
        root = child
    return root


@dataclass(frozen=True)
class Step:
    """Describes one call.

    Its arguments are plain JSON, or an object of one key that `_decoded` knows.
    """

    call: str
    """A module's path in the model, or the name of one of the `functions`."""
    is_module: bool
    arguments: list[JsonValue]
    keywords: dict[str, JsonValue]
    output: int | list[int]
    """The number of the value that it gives, or of each tensor in what it gives."""

    def __post_init__(self) -> None:
        if not self.is_module and self.call not in functions():
            raise ValueError(f"{self.call} is none of torch's functions on tensors")

    @cached_property
    def inputs(self) -> list[int]:
        return list(_values_in([*self.arguments, *self.keywords.values()]))

    @cached_property
    def only_values(self) -> list[int] | None:
        """Return the numbers of its arguments, if it takes nothing else. Most steps are so."""
        is_so = not self.keywords and self.arguments == [{"value": n} for n in self.inputs]
        return self.inputs if is_so else None

    @property
    def outputs(self) -> list[int]:
        return _listed(self.output)

    @property
    def is_plain(self) -> bool:
        """Return whether it calls a module as an nn.Sequential would."""
        return self.is_module and len(self.only_values or ()) == 1 and isinstance(self.output, int)


def _listed(numbers: int | list[int]) -> list[int]:
    return [numbers] if isinstance(numbers, int) else numbers


def _values_in(argument: Any) -> Iterator[int]:
    match argument:
        case {"value": int(number)}:
            yield number
        case list() | dict():
            for each in argument.values() if isinstance(argument, dict) else argument:
                yield from _values_in(each)


@dataclass(frozen=True)
class Program:
    """Holds the steps from a layer's or module's inputs (values 0 and up) to its output."""

    steps: tuple[Step, ...]
    result: int | list[int]

    @cached_property
    def spent(self) -> list[list[int]]:
        """Return for each step the values that no later one needs."""
        used = [{*step.inputs, *step.outputs} for step in self.steps]
        last = {number: at for at, numbers in enumerate(used) for number in numbers}
        last |= dict.fromkeys(_listed(self.result), len(used))
        return [[n for n in numbers if last[n] == at] for at, numbers in enumerate(used)]

    def run(self, root: nn.Module, *inputs: Tensor) -> Any:
        values, known = dict(enumerate(inputs)), functions()
        for step, spent in zip(self.steps, self.spent, strict=True):
            call = module_at(root, step.call) if step.is_module else known[step.call]
            if (numbers := step.only_values) is not None:
                output = call(*map(values.__getitem__, numbers))
            else:
                given = _decoded(step.arguments, values, root, inputs)
                named = {n: _decoded(v, values, root, inputs) for n, v in step.keywords.items()}
                output = call(*given, **named)
                del given, named
            if isinstance(step.output, int):
                values[step.output] = output
            else:
                values.update(zip(step.output, _results_in(output), strict=True))
            del output
            for number in spent:
                del values[number]
        result = self.result
        return values[result] if isinstance(result, int) else tuple(values[n] for n in result)

    @cached_property
    def chained(self) -> tuple[Self, dict[str, list[str]]]:
        """Return a program with one step for each chain of modules that feed the next, and the
        chains.
        """
        uses = Counter([*_listed(self.result), *(n for step in self.steps for n in step.inputs)])
        groups: list[list[Step]] = []
        for step in self.steps:
            last = groups[-1][-1] if groups else None
            is_next = last and last.is_plain and step.is_plain and step.inputs == [last.output]
            if is_next and uses[step.inputs[0]] == 1:
                groups[-1].append(step)
            else:
                groups.append([step])
        steps, chains = [], {}
        for first, *rest in groups:
            if first.is_plain:
                paths = [step.call for step in (first, *rest)]
                chains[name := "chain@" + "+".join(paths).replace(".", "/")] = paths
                steps.append(replace(first, call=name, output=(first, *rest)[-1].output))
            else:
                steps.append(first)
        return replace(self, steps=tuple(steps)), chains


def plain_value(encoded: JsonValue) -> Any:
    """Return a value that names no tensor."""
    return _decoded(encoded, {}, None, ())


def _decoded(argument: Any, values: dict[int, Any], root: Any, inputs: tuple[Tensor, ...]) -> Any:
    if isinstance(argument, list):
        return [
            _decoded(each, values, root, inputs) if isinstance(each, (list, dict)) else each
            for each in argument
        ]
    if not isinstance(argument, dict):
        return argument
    [(kind, content)] = argument.items()
    match kind:
        case "value":
            return values[content]
        case "tensor":
            path, _, name = content.rpartition(".")
            if isinstance(found := getattr(module_at(root, path), name), Tensor):
                return found
            [tensor] = tensors_in(found)
            return tensor
        case "batch":
            return inputs[0].shape[0] * content
        case "device":
            return inputs[0].device
        case "attribute" if content.rpartition(".")[2] in CHANGING:
            path, _, name = content.rpartition(".")
            return getattr(module_at(root, path), name)
        case "float":
            return float(content)
        case "named":
            return NAMED[content]
    items = _decoded(content, values, root, inputs)
    return slice(*items) if kind == "slice" else dict(items) if kind == "dict" else tuple(items)


@dataclass(frozen=True)
class Layer:
    name: str
    holds: tuple[str, ...]
    """The paths of the modules and tensors that it takes from the model."""
    in_eval: Program
    in_training: Program | None = None
    """This is None if the layer does the same in training."""

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @classmethod
    def calling(cls, path: str) -> Self:
        return cls(path, (path,), Program((Step(path, True, [{"value": 0}], {}, 1),), 1))

    def program(self, *, training: bool) -> Program:
        return (training and self.in_training) or self.in_eval
