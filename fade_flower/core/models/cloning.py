"""A copy of a layer around given tensors. Every client needs one, and `deepcopy` is slow."""

from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType, NoneType

from torch import Tensor, nn

CONTENTS = {"_parameters", "_buffers", "_modules"}
CONSTANTS = NoneType, bool, int, float, str, FunctionType, BuiltinFunctionType
COPYING = ("__deepcopy__", "__getstate__", "__setstate__", "__setattr__", "_load_from_state_dict")


def is_clonable(model: nn.Module) -> bool:
    """Return whether `clone` gives what a deep copy would.

    It does not with hooks, lists or shared parts.
    """
    modules = [module for _, module in model.named_modules(remove_duplicate=False)]
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    is_tree = len(set(modules)) == len(modules) and set(names) == model.state_dict().keys()
    return is_tree and all(map(_is_plain, modules))


def _is_plain(module: nn.Module) -> bool:
    classes = (each for each in type(module).__mro__ if not each.__module__.startswith("torch."))
    if any(name in vars(each) for each in classes if each is not object for name in COPYING):
        return False
    others = (value for name, value in vars(module).items() if name not in CONTENTS)
    return all(not v if isinstance(v, dict | set) else _is_constant(v) for v in others)


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, CONSTANTS)


def clone(module: nn.Module, tensors: Mapping[str, Tensor], path: str = "") -> nn.Module:
    """Return a copy of the module that holds these tensors themselves.

    `path` is what their names start with.
    """
    twin = object.__new__(type(module))
    vars(twin).update(
        {name: v.copy() if isinstance(v, dict | set) else v for name, v in vars(module).items()}
    )
    for name, blank in module._parameters.items():
        if blank is not None:
            twin._parameters[name] = nn.Parameter(tensors[path + name], blank.requires_grad)
    for name, buffer in module._buffers.items():
        if buffer is not None:
            twin._buffers[name] = tensors[path + name]
    for name, child in module._modules.items():
        if child is not None:
            twin._modules[name] = clone(child, tensors, f"{path}{name}.")
    return twin
