"""Running a model on meta tensors, and noting each call of a module or of a torch function.

`torch.export` would give a flat graph of operators, fixed in one mode. A recording keeps the
model's own modules, which a client switches between modes, and which the savings and fast paths
replace.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name

from fade_flower.core.models.program import FACTORIES, functions, tensors_in

# A prime that no model holds by chance, so each multiple of it comes from the size of the batch.
BATCH = 1009
MAX_CALLS = 50_000


class CannotCut(Exception):
    """This is raised for a model that cannot be cut. Its text names the place and the reason."""


@dataclass(eq=False)
class Call:
    name: str
    """A module's path, or a function's name."""
    module: nn.Module | None
    arguments: list[Any]
    keywords: dict[str, Any]
    within: tuple[str, ...] = ()
    """The paths of the modules that were running."""
    fault: str = ""
    """Why a program could not make this call."""
    output: Any = None
    changed: list[Tensor] = field(default_factory=list)
    """These are the inputs that the call overwrote."""
    inner: list["Call"] = field(default_factory=list)

    def __post_init__(self) -> None:
        # The caller may go on to fill a list that it has passed.
        self.arguments = [list(each) if type(each) is list else each for each in self.arguments]
        self.inputs = tensors_in((self.arguments, self.keywords))
        self.outputs: list[Tensor] = []
        self._versions = [tensor._version for tensor in self.inputs]

    def finish(self, output: Any) -> None:
        self.output, self.outputs = output, tensors_in(output)
        versions = zip(self.inputs, self._versions, strict=True)
        self.changed = [tensor for tensor, before in versions if tensor._version != before]

    def walk(self) -> Iterator["Call"]:
        yield self
        for call in self.inner:
            yield from call.walk()

    @property
    def place(self) -> str:
        return _place(self.within)


def _place(paths: tuple[str, ...]) -> str:
    return paths[-1] if paths else "its forward"


class _Recorder(TorchFunctionMode):
    def __init__(self, root: Call) -> None:
        super().__init__()
        self.running, self.count = [root], 0

    @property
    def within(self) -> tuple[str, ...]:
        return tuple(call.name for call in self.running[1:])

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        call = Call(str(resolve_name(func) or func), None, list(args), dict(kwargs or {}))
        call.finish(func(*args, **call.keywords))
        if call.outputs or call.changed:
            if call.name not in functions():
                call.fault = f"calls {call.name}, which is none of torch's functions on tensors"
            if func in FACTORIES:
                call.keywords["device"] = call.outputs[0].device
            self._add(call)
        return call.output

    def _add(self, call: Call) -> None:
        call.within, self.count = self.within, self.count + 1
        if self.count > MAX_CALLS:
            raise ValueError(f"it takes over {MAX_CALLS:,} steps")
        if not torch.is_grad_enabled():
            call.fault = "turns gradients off, or defines its own. Move that to a module of its own"
        self.running[-1].inner.append(call)

    def enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._add(call := Call(path, module, list(args), dict(kwargs)))
        self.running.append(call)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.running.pop().finish(output)


Forward = Callable[[nn.Module, Tensor], Tensor]


def record(model: nn.Module, forward: Forward, shape: tuple[int, ...]) -> Call:
    """Record `forward(model, pixels)`, for a model on the meta device and images of this shape."""
    # Twice, since another thread may have drawn.
    for _ in range(2):
        before = _other_generators()
        root = _record(model, forward, shape)
        if _other_generators() == before:
            return root
    raise CannotCut("it draws from Python's or NumPy's random numbers. Use torch's")


def _other_generators() -> object:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest


def _record(model: nn.Module, forward: Forward, shape: tuple[int, ...]) -> Call:
    pixels = torch.empty(BATCH, *shape, device="meta")
    recorder, hooks = _Recorder(root := Call("", model, [pixels], {})), []
    for path, module in list(model.named_modules())[1:]:
        if isinstance(module, torch.jit.ScriptModule):
            raise CannotCut(f"{path} is a ScriptModule, whose calls cannot be seen")
        enter = partial(recorder.enter, path)
        hooks.append(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
        hooks.append(module.register_forward_hook(recorder.leave))
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.device("meta"), recorder:
            root.finish(forward(model, pixels))
    except Exception as error:
        raise CannotCut(f"{_place(recorder.within)} {explained(error, shape)}") from None
    finally:
        for hook in hooks:
            hook.remove()
    return root


def explained(error: Exception, shape: tuple[int, ...], batch: int = BATCH) -> str:
    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    if "meta tensor" in reason or "data-dependent" in reason or "data independent" in reason:
        return "reads a tensor's values, so its steps depend on the images"
    if "device" in reason and "meta" in reason:
        return "uses a tensor that is neither a parameter nor a buffer"
    return f"fails on {'x'.join(map(str, shape))} inputs, in a batch of {batch}: {reason}"
