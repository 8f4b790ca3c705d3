"""Cutting any model into layers, at places where exactly one activation is live.

The model is recorded once in each mode. A module that holds several layers is opened: a program
makes its calls in its place. All other modules run their own code.

Recorded code may use the batch size as a factor, as in `x.view(n * 4, -1)`, but in no other
arithmetic. Weights that `forward` never uses are kept, and frozen.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

from torch import Tensor, nn

from fade_flower.core.models.encoding import Encoder, is_encodable
from fade_flower.core.models.program import Layer, Program, module_at
from fade_flower.core.models.recording import BATCH, Call, CannotCut, Forward, record

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
PRODUCTS = {"linear", "conv1d", "conv2d", "conv3d", "matmul", "__matmul__", "mm", "einsum"}
# A block of convolutions with only these between them is opened too, for the fast paths' sake.
SIMPLE = {"add", "add_", "relu", "relu_", "cat", "flatten"}


class Cut(NamedTuple):
    place: int
    """The number of calls before it."""
    features: Tensor


def cut(model: nn.Module, forward: Forward, shape: tuple[int, ...]) -> tuple[Layer, ...]:
    """Cut the model into layers.

    The model is on the meta device, and `forward(model, pixels)` gives its logits.
    """
    return _Cutter(model, forward, shape).layers()


class _Cutter:
    def __init__(self, model: nn.Module, forward: Forward, shape: tuple[int, ...]) -> None:
        self.model = model
        # A module may replace a buffer as it runs, so each recording is followed by a new look.
        self.known = list(chain(model.named_parameters(), model.named_buffers()))
        self.roots = []
        for training in (False, True):
            self.roots.append(record(model.train(training), forward, shape))
            self.known += model.named_buffers()
        self.paths = {id(tensor): path for path, tensor in self.known}
        saved = model.state_dict()
        self.state = {number for number, path in self.paths.items() if path in saved}
        """The ids of the tensors that travel, and so belong to one layer."""
        calls = [call for root in self.roots for call in root.walk() if call.module]
        self.sealed = {call.name for call in calls if not self._can_open(call)}

    def layers(self) -> tuple[Layer, ...]:
        for call in (call for root in self.roots for call in root.inner if call.fault):
            raise CannotCut(f"its forward {call.fault}")
        if _function([*self.roots[0].walk()][-1]) == "softmax":
            raise CannotCut("it ends in a Softmax, which hides gradients from the attack")
        # First find the cuts, and then open no more than they need.
        layers_within = defaultdict(set)
        for flow, cuts in self._cut_flows(lambda call: not self._is_block(call.name)):
            for name, (start, stop) in zip(cuts, _spans(flow, cuts), strict=True):
                for call in filter(flow.weights_of, flow.calls[start.place : stop.place]):
                    for path in call.within:
                        layers_within[path].add(name)
        in_eval, in_training = (
            list(self._layers(flow, cuts))
            for flow, cuts in self._cut_flows(lambda call: len(layers_within[call.name]) > 1)
        )
        return tuple(map(_in_both_modes, in_eval, in_training))

    def _cut_flows(self, opens: Callable[[Call], bool]) -> list[tuple["_Flow", dict[str, Cut]]]:
        """Return for each mode its calls, and where each layer starts in them."""
        flows = [_Flow(root, self._opened(root.inner, opens), self) for root in self.roots]
        found = [flow.cuts() for flow in flows]
        if not found[0]:
            raise CannotCut("it has no convolution or linear layer")
        always = set.intersection(*(flow.used_before(len(flow.calls)) for flow in flows))

        def is_common(name: str) -> bool:
            before = [
                (cuts[name].features.shape, frozenset(flow.used_before(cuts[name].place) & always))
                for flow, cuts in zip(flows, found, strict=True)
                if name in cuts
            ]
            return before[:1] == before[1:]

        first, *others = found[0]
        names = list(filter(is_common, others))
        return [
            (flow, {first: Cut(0, flow.pixels)} | {name: cuts[name] for name in names})
            for flow, cuts in zip(flows, found, strict=True)
        ]

    def _can_open(self, call: Call) -> bool:
        assert call.module is not None
        if not call.module._modules or not is_encodable(call.inner, call.inputs, self.paths):
            return False
        made = chain(call.inputs, *(inner.outputs for inner in call.inner))
        return set(map(id, call.outputs)) <= {*map(id, made), *self.paths}

    def _opened(self, calls: list[Call], opens: Callable[[Call], bool]) -> list[Call]:
        result = []
        for call in calls:
            if call.module is not None and call.name not in self.sealed and opens(call):
                result += self._opened(call.inner, opens)
            elif type(call.module) is not nn.Identity or call.inner:
                result.append(call)
        return result

    def _is_block(self, path: str) -> bool:
        """Return whether this module stays whole.

        An item of a list of modules does, unless it is a stage with such a list.
        """
        parent = module_at(self.model, path.rpartition(".")[0])
        inside = module_at(self.model, path).modules()
        lists = (module for module in inside if isinstance(module, CONTAINERS))
        is_stage = any(sum(_matrices(m) > 1 for m in each.children()) > 1 for each in lists)
        return isinstance(parent, CONTAINERS) and not is_stage

    def _is_simple(self, call: Call) -> bool:
        assert call.module is not None
        has_convolution = any(isinstance(each, nn.Conv2d) for each in call.module.modules())
        if not has_convolution and call.module.state_dict():
            return False
        return len(call.module.state_dict()) == sum(
            len(child.state_dict()) for child in call.module.children()
        ) and all(inner.module is not None or _function(inner) in SIMPLE for inner in call.inner)

    def _layers(self, flow: "_Flow", cuts: dict[str, Cut]) -> Iterator[Layer]:
        for name, (start, stop) in zip(cuts, _spans(flow, cuts), strict=True):
            whole = flow.calls_between(start.place, stop.place)
            calls = self._opened(whole, self._is_simple)
            holds = dict.fromkeys(path for call in calls for path in self._needs(call))
            yield Layer(name, tuple(holds), self._program(flow, calls, start, stop))

    def _needs(self, call: Call) -> Iterator[str]:
        if call.module is not None:
            yield call.name
        for path in (self.paths[id(each)] for each in call.inputs if id(each) in self.paths):
            # A weight that is read from outside comes with its module, which may have an adapter.
            owner = path.rpartition(".")[0]
            yield owner if owner and not module_at(self.model, owner)._modules else path

    def _program(self, flow: "_Flow", calls: list[Call], start: Cut, stop: Cut) -> Program:
        encoder, memory = Encoder(start.features, self.paths), _memory(start.features)
        if axes := flow.to_usual_layout(start):
            encoder.apply("movedim", start.features, *reversed(axes))
            encoder.apply("contiguous", start.features)
        # An attack, and the layer before, still need the input.
        if any(_memory(tensor) == memory for call in calls for tensor in call.changed):
            encoder.apply("clone", start.features)
        for call in calls:
            encoder.add(call)
        if axes := flow.to_usual_layout(stop):
            encoder.apply("movedim", stop.features, *axes)
        return encoder.program(stop.features)


class _Flow:
    """Holds a model's calls in one mode, and the tensors that pass between them."""

    def __init__(self, root: Call, calls: list[Call], cutter: _Cutter) -> None:
        self.calls, self.paths, self.state = calls, cutter.paths, cutter.state
        [self.pixels], self.logits = root.inputs, root.output
        self.uses = [self._state_used(call) for call in calls]
        # What follows from no image, weight or draw, such as a mask, each layer can make again.
        self.varying = {_memory(self.pixels)}
        for call, state in zip(calls, self.uses, strict=True):
            if state or "rand" in _function(call) or self._varies(call.inputs):
                self.varying.update(map(_memory, call.outputs + call.changed))

    def _state_used(self, call: Call) -> set[int]:
        own = call.module.state_dict(keep_vars=True).values() if call.module is not None else ()
        return {id(tensor) for tensor in chain(own, call.inputs)} & self.state

    def _varies(self, tensors: list[Tensor]) -> bool:
        return any(_memory(tensor) in self.varying for tensor in tensors)

    def used_before(self, place: int) -> set[int]:
        return set().union(*self.uses[:place])

    def weights_of(self, call: Call) -> str:
        """Return the path of the matrices that this call applies, if any."""
        if call.module is not None:
            return call.name if _matrices(call.module) else ""
        own = [self.paths[id(each)] for each in call.inputs if id(each) in self.state]
        return own[0].removesuffix(".weight") if own and _function(call) in PRODUCTS else ""

    def cuts(self) -> dict[str, Cut]:
        """Return the cuts by their names.

        A layer starts as late as it can before its first weights, and bears their name.
        """
        found: dict[str, Cut] = {}
        latest = None
        for place, (call, live) in enumerate(zip(self.calls, self._live(), strict=True)):
            if len(live) == 1 and id(live[0]) not in self.state and _is_batch(live[0]):
                latest = Cut(place, live[0])
            if name := self.weights_of(call):
                found |= {name: latest} if latest else {}
                latest = None
        return found

    def _live(self) -> list[list[Tensor]]:
        """Return for each call the varying tensors and the weights still needed before it."""
        first, last = {id(self.pixels): -1}, {id(self.logits): len(self.calls)}
        tensors = {id(self.pixels): self.pixels}
        for place, call in enumerate(self.calls):
            own = call.module.state_dict(keep_vars=True).values() if call.module is not None else ()
            for tensor in chain(own, call.inputs, call.outputs):
                if id(tensor) in self.state or self._varies([tensor]):
                    tensors[id(tensor)] = tensor
                    first.setdefault(id(tensor), place)
                    last[id(tensor)] = max(place, last.get(id(tensor), 0))
        live: list[list[Tensor]] = [[] for _ in self.calls]
        for number, tensor in tensors.items():
            for each in live[first[number] + 1 : last.get(number, 0) + 1]:
                each.append(tensor)
        return live

    def calls_between(self, start: int, stop: int) -> list[Call]:
        """Return these calls, after the earlier calls that make constants if these need one."""
        calls = self.calls[start:stop]
        constants = [c for c in self.calls[:start] if not self._varies(c.inputs + c.outputs)]
        made = {id(tensor) for call in constants for tensor in call.outputs}
        needs_one = any(id(tensor) in made for call in calls for tensor in call.inputs)
        return constants * needs_one + calls

    def to_usual_layout(self, cut: Cut) -> tuple[int, int] | None:
        """Return how to move an axis of the features into the usual layout, or None.

        Heads expect maps with their channels first, and tokens with theirs last.
        """
        shape, before = cut.features.shape, reversed(self.calls[: cut.place])
        for inner in (inner for call in before for inner in reversed(list(call.walk()))):
            if (name := _function(inner)) == "linear" or name.startswith("conv"):
                channels = inner.output.shape[-1 if name == "linear" else 1]
                if len(shape) == 4 and shape[-1] == channels != shape[1]:
                    return -1, 1
                return (1, -1) if len(shape) == 3 and shape[1] == channels != shape[-1] else None
        return None


def _spans(flow: _Flow, cuts: dict[str, Cut]) -> Iterator[tuple[Cut, Cut]]:
    return pairwise([*cuts.values(), Cut(len(flow.calls), flow.logits)])


def _in_both_modes(in_eval: Layer, in_training: Layer) -> Layer:
    holds = dict.fromkeys(in_eval.holds + in_training.holds)
    outermost = (path for path in holds if not any(path.startswith(f"{p}.") for p in holds))
    other = None if in_training.in_eval == in_eval.in_eval else in_training.in_eval
    return replace(in_eval, holds=tuple(outermost), in_training=other)


def _function(call: Call) -> str:
    return "" if call.module is not None else call.name.rpartition(".")[2]


def _matrices(module: nn.Module) -> int:
    return sum(weights.ndim > 1 for weights in module.parameters())


def _memory(tensor: Tensor) -> int:
    """Return a number that is the same for a tensor and its views."""
    return int(tensor.untyped_storage()._cdata)


def _is_batch(tensor: Tensor) -> bool:
    sizes = [size for size in tensor.shape if size % BATCH == 0]
    return tensor.ndim > 1 and tensor.is_floating_point() and sizes == [len(tensor)] == [BATCH]
