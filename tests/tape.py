"""A CUDA graph's stand-in: it repeats a step's operators, and none of its Python."""

from torch import Tensor, no_grad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result

    @no_grad()
    def replay(self):
        """Each result goes where the recorded one lies, so later operators read it there."""
        for func, args, kwargs, recorded in self.calls:
            args = tree_map_only(Tensor, Tensor.detach, args)
            pairs = zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True)
            for old, new in pairs:
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


def record_tape(step, turns=None):
    step()
    with Tape() as tape:
        step()

    def replay():
        with turns.given_up():
            tape.replay()

    return replay if turns else tape.replay
