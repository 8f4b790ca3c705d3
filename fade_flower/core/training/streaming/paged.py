"""Weights, gradients and an optimiser's state that lie on disk, and can still be changed.

An operator that goes value by value is only noted, and runs whenever its result is read. So
clipping, a step and an upload's encoding write nothing, and need no code of their own for the disk.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fade_flower.core.memory import read_ahead
from fade_flower.core.training.stored import Stored
from fade_flower.core.training.streaming.scratch import Load, Scratch

aten = torch.ops.aten
CONSTANTS = {aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like}
RANDOM = {aten.rand_like, aten.randn_like}
COPIES = {aten.clone, aten._to_copy, aten.copy_}
# torch does not tag these as pointwise.
BY_VALUE = {*COPIES, aten.zero_, aten.fill_, aten._fused_adamw_}
NOW = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}
# Past so many operators for one read, a result is written.
MOST_WORK = 64


class Values(NamedTuple):
    """Describes what a tensor holds at one moment. It never changes."""

    load: Load
    is_new: bool = False
    """Each load makes a tensor of its own."""
    work: int = 0
    """How many noted operators a load runs."""
    sources: frozenset[int] = frozenset()
    """The caller's own tensors that a load reads."""


class Pager:
    """Manages all the paged tensors of one job."""

    def __init__(self, scratch: Scratch) -> None:
        self.scratch, self.cells = scratch, WeakSet[_Cell]()

    def borrowed(self, given: Tensor, dtype: torch.dtype, device: torch.device) -> "Paged":
        """Return a tensor that starts from these values, and never writes to them."""
        is_packed = isinstance(given, Stored) and given.make is not None
        load = given.detach if given.is_contiguous() else given.contiguous
        values = Values(load, work=int(is_packed), sources=frozenset([id(given)]))
        return self.holding(values, given.shape, dtype, device)

    def paged(self, tensor: Tensor) -> "Paged":
        values = Values(self.scratch.put(tensor.contiguous()))
        return self.holding(values, tensor.shape, tensor.dtype, tensor.device)

    def holding(
        self, values: Values, shape: torch.Size, dtype: torch.dtype, device: torch.device
    ) -> "Paged":
        self.cells.add(cell := _Cell(self, values, dtype))
        return Paged(cell, torch.empty(shape, device="meta"), device)

    def settle(self, tensors: Iterable[Tensor] | None = None) -> None:
        """Write what has only been noted, of these tensors or of all, before it is read often."""
        chosen = (each.cell for each in tensors or () if isinstance(each, Paged))
        for cell in list(self.cells if tensors is None else chosen):
            if cell.values.work:
                cell.values = Values(self.scratch.put(_own(cell.values, cell.dtype)))


@dataclass(eq=False)
class _Cell:
    """Holds what a tensor shares with its views."""

    pager: Pager
    values: Values
    dtype: torch.dtype


def _own(values: Values, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    return _converted(values.load(), dtype, device, copy=not values.is_new)


def _converted(
    tensor: Tensor, dtype: torch.dtype, device: torch.device | None, *, copy: bool = False
) -> Tensor:
    """Return the tensor in this type and on this device.

    Inside a handler, `to` would reach a stored tensor as if it only made a view.
    """
    if isinstance(tensor, Stored) and (copy or (tensor.dtype, tensor.device) != (dtype, device)):
        tensor, copy = tensor.clone(), False
    if isinstance(tensor, Stored):
        return tensor
    moved = tensor.to(device, dtype)
    return moved.clone() if copy and moved is tensor else moved


class Paged(Stored):
    """Looks like an ordinary tensor to torch.

    Its `source` only says which values this is a view of.
    """

    cell: _Cell
    place: torch.device
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cell: _Cell, source: Tensor, device: torch.device) -> "Paged":
        paged: Any = Stored.__new__(cls, source, cell.dtype, device)
        paged.cell, paged.place = cell, device
        return paged  # type: ignore[no-any-return]

    def _assign(self, other: Tensor) -> None:
        if not (isinstance(other, Paged) and other.cell is self.cell):
            self.data.copy_(other)

    # torch would swap what this wraps, and leave the values as they were.
    data = property(Tensor.data.__get__, _assign)  # type: ignore[attr-defined]

    @property
    def is_whole(self) -> bool:
        return self.source.is_contiguous() and (
            self.source.nbytes == self.source.untyped_storage().nbytes()
        )

    def read_ahead(self) -> None:
        if not (self.cell.values.is_new or self.cell.values.work):
            lying = self.cell.values.load()
            read_ahead(lying.source if isinstance(lying, Stored) else lying)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, own = kwargs or {}, args[0]
        if torch.Tag.inplace_view in func.tags:
            raise NotImplementedError(f"{func} cannot change the shape of a streamed weight")
        if func.is_view and isinstance(own, Paged) and func is not aten.view.dtype:
            views = func(own.source, *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: Paged(own.cell, view, own.place), views)
        written = _written_by(func, args, kwargs)
        if _can_wait(func, args, kwargs, written):
            return _noted(func, args, kwargs, written)
        cells = {id(each.cell): each.cell for each in written if isinstance(each, Paged)}
        result, changed = _Call.of(func, args, kwargs, frozenset(cells)).run()
        for key, cell in cells.items():
            cell.values = Values(cell.pager.scratch.put(changed.pop(key)))
        if func.overloadpacket in RANDOM:
            return own.cell.pager.paged(result)
        return written[0] if written and isinstance(result, Tensor) else result


def _written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if not func._schema.is_mutable:
        return []
    formal = func._schema.arguments
    given = dict(zip((each.name for each in formal), args, strict=False)) | kwargs
    names = (each.name for each in formal if each.alias_info and each.alias_info.is_write)
    return [t for t in tree_leaves([given.get(name) for name in names]) if isinstance(t, Tensor)]


def _can_wait(func: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> bool:
    """Return whether running it later gives the same, and holds no memory meanwhile."""
    if func.overloadpacket in CONSTANTS:
        return True
    if not (torch.Tag.pointwise in func.tags or func.overloadpacket in BY_VALUE):
        return False
    tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
    paged = [each for each in tensors if isinstance(each, Paged)]
    values = [each.cell.values for each in paged]
    return (
        NOW.isdisjoint(func.tags)
        and len(func._schema.returns) <= 1
        and "out" not in kwargs
        and kwargs.get("memory_format") != torch.channels_last
        and all(isinstance(each, Paged) for each in written)
        and all(
            each.shape == paged[0].shape if isinstance(each, Stored) else each.ndim == 0
            for each in tensors
        )
        and sum(each.work for each in values) < MOST_WORK
        # A caller may put each result in the place of the tensor that it came from.
        and len(frozenset().union(*(each.sources for each in values))) <= 1
    )


def _noted(func: Any, args: Any, kwargs: dict[str, Any], written: list[Any]) -> Any:
    paged = [each for each in tree_leaves(args) if isinstance(each, Paged)]
    first, last = paged[0], paged[-1]
    device = kwargs.get("device") or first.place
    kwargs = {key: value for key, value in kwargs.items() if key not in ("device", "memory_format")}
    dtype = kwargs.get("dtype") or first.dtype
    if func.overloadpacket in CONSTANTS:
        blank = torch.empty((), dtype=dtype).expand(first.shape)
        values = Values(partial(func, blank, *args[1:], **kwargs), is_new=True)
        return first.cell.pager.holding(values, first.shape, dtype, device)

    is_copy = func.overloadpacket in COPIES and len(paged) == 1 + len(written)
    if is_copy and first.is_whole and last.is_whole and last.dtype == dtype:
        if not written:
            return first.cell.pager.holding(last.cell.values, first.shape, dtype, device)
        first.cell.values = last.cell.values
        return first

    # An optimiser's count of steps will have moved on by then.
    args = tree_map_only(Tensor, lambda t: t if isinstance(t, Stored) else t.clone(), args)
    call = _Call.of(func, args, kwargs, frozenset(id(each.cell) for each in written))
    work = 1 + sum(each.cell.values.work for each in paged)
    sources = frozenset[int]().union(*(each.cell.values.sources for each in paged))
    for each in written:
        each.cell.values = Values(partial(call.changed, id(each.cell)), True, work, sources)
    if written:
        return first if func._schema.returns else None
    ones = tree_map_only(Tensor, lambda t: torch.ones([1] * t.ndim, dtype=t.dtype), args)
    values = Values(call.result, True, work, sources)
    return first.cell.pager.holding(values, first.shape, func(*ones, **kwargs).dtype, device)


@dataclass(frozen=True)
class _Seen:
    """Holds a paged tensor as it was when an operator was given it."""

    key: int
    values: Values
    source: Tensor
    dtype: torch.dtype
    device: torch.device

    def within(self, whole: Tensor) -> Tensor:
        start = whole.storage_offset() + self.source.storage_offset()
        return whole.as_strided(self.source.shape, self.source.stride(), start)


@dataclass(frozen=True)
class _Call:
    func: Callable[..., Any]
    given: Any
    written: frozenset[int]

    @classmethod
    def of(cls, func: Any, args: Any, kwargs: Any, written: frozenset[int]) -> "_Call":
        def seen(each: Paged) -> _Seen:
            return _Seen(id(each.cell), each.cell.values, each.source, each.dtype, each.place)

        return cls(func, tree_map_only(Paged, seen, (args, kwargs)), written)

    def run(self) -> tuple[Any, dict[int, Tensor]]:
        """Return the operator's result, and new values for the tensors that it writes to."""
        changed: dict[int, Tensor] = {}

        def loaded(each: _Seen) -> Tensor:
            if each.key not in self.written:
                return _converted(each.within(each.values.load()), each.dtype, each.device)
            if each.key not in changed:
                changed[each.key] = _own(each.values, each.dtype, each.device)
            return each.within(changed[each.key])

        args, kwargs = tree_map_only(_Seen, loaded, self.given)
        return self.func(*args, **kwargs), changed

    def result(self) -> Tensor:
        result: Tensor = self.run()[0]
        return result.contiguous()

    def changed(self, key: int) -> Tensor:
        return self.run()[1][key]
