"""Frozen weights that take their full memory only while an operator reads them."""

from collections.abc import Callable, Iterable, Set
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fade_flower.core.models.architecture import Part, Tensors
from fade_flower.core.training.memory_plan import MemoryPlan


class Stored(Tensor):
    """Looks like an ordinary tensor to a model and to autograd. Its values lie in `source`.

    That may be a mapped file, whose pages `release` gives back, or be of a narrower type. Autograd
    saves this and not the values, so the backward pass loads them again.
    """

    source: Tensor
    release: Callable[[], None]
    make: Callable[[], Tensor] | None
    """If this is given, it computes them, and `source` only says which of them this is a view
    of."""
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        source: Tensor,
        dtype: torch.dtype,
        device: torch.device,
        release: Callable[[], None] = lambda: None,
        make: Callable[[], Tensor] | None = None,
    ) -> "Stored":
        stored = Tensor._make_wrapper_subclass(
            cls, source.shape, source.stride(), source.storage_offset(), dtype=dtype, device=device
        )
        stored.source, stored.release, stored.make = source, release, make
        return stored

    @classmethod
    def made_by(cls, make: Callable[[], Tensor], blank: Tensor) -> "Stored":
        source = torch.empty(blank.shape, dtype=blank.dtype, device="meta")
        return cls(source, blank.dtype, torch.device("cpu"), make=make)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func.is_view and isinstance(own := args[0], Stored):  # Such as a matrix's transpose.
            views = func(own.source, *args[1:], **(kwargs or {}))
            return tree_map_only(Tensor, own._like, views)
        loaded, named = tree_map_only(Stored, Stored._loaded, (args, kwargs or {}))
        result = func(*loaded, **named)
        for each in tree_leaves((args, kwargs)):
            if isinstance(each, Stored):
                each.release()
        return result

    def _like(self, source: Tensor) -> "Stored":
        return Stored(source, self.dtype, self.device, self.release, self.make)

    def _loaded(self) -> Tensor:
        view = self.source
        if self.make:
            view = self.make().as_strided(view.shape, view.stride(), view.storage_offset())
        return view.to(self.device, self.dtype)


def store_frozen(
    tensors: Tensors,
    parts: Iterable[Part],
    trainable: Set[str],
    memory_plan: MemoryPlan,
    device: torch.device,
) -> None:
    """Put the matrices that do not train where the plan has them, in place and one at a time."""
    if (place := memory_plan.frozen_weights) == "memory":
        return
    for name, blank in ((n, part.blanks[n]) for part in parts for n in part.matrices - trainable):
        given = tensors[name]
        if place == "rounded":
            tensors[name] = given.half().to(blank.dtype)
        elif place == "half":
            tensors[name] = Stored(given.to(device, torch.float16, copy=True), blank.dtype, device)
        elif isinstance(given, Stored):
            tensors[name] = Stored(given.source, blank.dtype, device, given.release, given.make)
        else:
            tensors[name] = Stored(given, blank.dtype, device)
