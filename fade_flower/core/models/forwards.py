"""Recording the forward of each of a library's modules as a program of its own.

Sizes, types and devices that the code reads from a tensor are read by the program too. So it takes
any batch, any length of text and any slice of the channels, and follows autocast.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from itertools import chain, count
from typing import Any

import torch
from pydantic import JsonValue
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name

from fade_flower.core.models.described import CONSTANT
from fade_flower.core.models.encoding import Encoder
from fade_flower.core.models.program import (
    ARITHMETIC,
    CHANGING,
    Program,
    Step,
    functions,
    tensors_in,
)
from fade_flower.core.models.recording import CannotCut

SIZE, SHAPE = "torch.Tensor.size", "torch.Tensor.shape.__get__"
DTYPE, DEVICE = "torch.Tensor.dtype.__get__", "torch.Tensor.device.__get__"
# No model asks for this type by name, so a call that is given it has it from some tensor.
TRACED_TYPE = torch.float64
BATCH = 5


class _Size(int):
    """Stands for a number that follows from a tensor's shape.

    Sums and products of it are noted as steps.
    """

    forward: "_Forward"


def _noting(name: str, *, is_reflected: bool) -> Callable[[_Size, Any], Any]:
    def method(size: _Size, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        pair = (other, size) if is_reflected else (size, other)
        return size.forward.size(functions()[name](*pair), name, *pair)

    return method


for _name in ARITHMETIC:
    setattr(_Size, _name.removeprefix("int."), _noting(_name, is_reflected=False))
    setattr(_Size, _name.replace("int.__", "__r"), _noting(_name, is_reflected=True))


class _Attribute:
    """Stands for a number that is one of a module's `CHANGING` attributes."""

    module: nn.Module
    name: str


class _Count(_Attribute, int):
    pass


class _Share(_Attribute, float):
    pass


def _mark_attributes(module: nn.Module) -> None:
    for name in CHANGING:
        if isinstance(value := vars(module).get(name), int | float):
            marked = _Count(value) if isinstance(value, int) else _Share(value)
            marked.module, marked.name = module, name
            setattr(module, name, marked)


class _Forward(Encoder):
    """Encodes one call of a module."""

    def __init__(
        self, module: nn.Module, inputs: list[Tensor], keep: Callable[[Tensor], int]
    ) -> None:
        tensors = chain(module.named_parameters(), module.named_buffers())
        self.paths, self.steps = {id(tensor): path for path, tensor in tensors}, []
        self.numbers = {id(tensor): number for number, tensor in enumerate(inputs)}
        self.fresh, self.keep = count(len(inputs)), keep
        self.modules = {each: path for path, each in module.named_modules()}
        self.alive: list[object] = [inputs]  # So that no id is used twice.
        self.last_read: dict[object, int] = {}
        self.is_done = False

    def step(self, call: str, given: Any, named: Any, output: Any, *, is_module: bool) -> None:
        arguments = [self.encoded(each) for each in given]
        keywords = {name: self.encoded(each) for name, each in named.items()}
        is_one = isinstance(output, Tensor | _Size)
        self.alive.append(outputs := [output] if is_one else tensors_in(output))
        numbers = list(map(self._number, outputs))
        self.steps.append(
            Step(call, is_module, arguments, keywords, numbers[0] if is_one else numbers)
        )

    def size(self, value: int, call: str, *arguments: object) -> int:
        if self.is_done:
            return value
        size = _Size(value)
        size.forward = self
        self.step(call, arguments, {}, size, is_module=False)
        return size

    def followed(self, call: str, arguments: Any, keywords: Any, output: Any) -> Any:
        """Return what was read of a tensor, in a form that later steps can be traced back to."""
        if isinstance(output, torch.Size) and call in (SIZE, SHAPE):
            return torch.Size([self.size(n, SIZE, arguments[0], at) for at, n in enumerate(output)])
        if call in (SIZE, "torch.Tensor.numel"):
            return self.size(output, call, *arguments, *keywords.values())
        if call in (DTYPE, DEVICE):
            self.last_read[output] = number = next(self.fresh)
            self.steps.append(Step(call, False, [self.encoded(arguments[0])], {}, number))
        return output

    def encoded(self, argument: Any) -> JsonValue:
        match argument:
            case _Size() if id(argument) in self.numbers:
                return {"value": self.numbers[id(argument)]}
            case _Attribute() if argument.module in self.modules:
                return {"attribute": f"{self.modules[argument.module]}.{argument.name}"}
            case int() if not isinstance(argument, bool):
                return int(argument)
            case torch.device() if argument.type == "cpu":
                return "cpu"
            case torch.device() | torch.dtype() if argument in (TRACED_TYPE, torch.device("meta")):
                if argument not in self.last_read:
                    raise TypeError(f"{argument} from none of its own tensors")
                return {"value": self.last_read[argument]}
            case Tensor(is_meta=False) if id(argument) not in self.numbers:
                return {"tensor": CONSTANT.format(self.keep(argument))}
        return super().encoded(argument)

    def finished(self, output: object) -> Program:
        """Return the program, without the sizes and types that were read but not used."""
        results = []
        for tensor in tensors_in(output):
            if id(tensor) not in self.numbers:  # It hands out a weight or a constant.
                self.step("torch.Tensor.__getitem__", (tensor, ...), {}, tensor, is_module=False)
            results.append(self.numbers[id(tensor)])
        self.is_done, needed, steps = True, set(results), list[Step]()
        for step in reversed(self.steps):
            is_reading = step.call in (SIZE, DTYPE, DEVICE, "torch.Tensor.numel", *ARITHMETIC)
            if not is_reading or step.output in needed:
                needed.update(step.inputs)
                steps.append(step)
        return Program(tuple(steps[::-1]), results[0] if isinstance(output, Tensor) else results)


class _Recorder(TorchFunctionMode):
    def __init__(self, wanted: set[nn.Module], keep: Callable[[Tensor], int]) -> None:
        super().__init__()
        self.wanted, self.keep = wanted, keep
        self.running: list[_Forward | None] = [None]
        self.programs = defaultdict[nn.Module, dict[bool, Program]](dict)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, str(resolve_name(func) or func)
        inputs = tensors_in((args, kwargs))
        versions = [tensor._version for tensor in inputs]
        output = func(*args, **kwargs)
        changes = versions != [tensor._version for tensor in inputs]
        if not changes and any(output is tensor for tensor in inputs):
            output = output[...]  # With another type or layout, this call would give a copy.
        if (forward := self.running[-1]) is None:
            return output
        if not (changes or tensors_in(output)):
            return forward.followed(name, args, kwargs, output)
        if not torch.is_grad_enabled():
            raise TypeError("it turns gradients off, or defines its own")
        forward.step(name, args, _without_defaults(func, kwargs), output, is_module=False)
        return output

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = tensors_in((args, kwargs))
        self.running.append(_Forward(module, inputs, self.keep) if module in self.wanted else None)

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        forward, caller = self.running.pop(), self.running[-1]
        self.running.append(None)  # What this reads of tensors is no part of the caller.
        if forward:
            program = forward.finished(output)
            if self.programs[module].setdefault(module.training, program) != program:
                raise TypeError(f"a {type(module).__name__} does not do the same in each call")
            args, kwargs = forward.alive[0], {}
        if caller:
            caller.step(caller.modules[module], args, kwargs, output, is_module=True)
        self.running.pop()


def _without_defaults(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Drop the keywords that have their default value.

    Torch's functions in Python pass on every keyword, also one that an earlier torch lacks.
    """
    known = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    return {n: v for n, v in keywords.items() if n not in known or v is not known[n].default}


def record_forwards(
    model: nn.Module, wanted: set[nn.Module], shape: tuple[int, ...], keep: Callable[[Tensor], int]
) -> dict[nn.Module, list[Program]]:
    """Return each wanted module's programs, that of eval mode first. This spoils the model.

    It is on the meta device. `keep` numbers a tensor that is neither its own nor computed.
    """
    inputs = torch.empty(BATCH, *shape, device="meta")
    model.eval()(inputs)  # What a library caches for all its models must not be of the traced type.
    model.to(TRACED_TYPE)
    recorder = _Recorder(wanted, keep)
    for module in model.modules():
        if module._forward_hooks or module._forward_pre_hooks:
            raise CannotCut(f"a {type(module).__name__} has hooks")
        _mark_attributes(module)
        module.register_forward_pre_hook(recorder.enter, with_kwargs=True)
        module.register_forward_hook(recorder.leave, with_kwargs=True)
    for training in (False, True):
        with torch.enable_grad(), recorder:
            model.train(training)(inputs.to(TRACED_TYPE))
    return {module: list(found.values()) for module, found in recorder.programs.items()}
