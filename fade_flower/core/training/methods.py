"""A method on the client: an objective that also has the weights, state and tensors of its own."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from fade_flower.core.memory import is_out_of_memory
from fade_flower.core.models.architecture import SERVER_STATE, Part, Tensors
from fade_flower.core.options.own_code import with_place
from fade_flower.core.training.objectives import Adversarial, Objective
from fade_flower.core.training.streaming.paged import Paged
from fade_flower.errors import FadeError, did_you_mean

HOOKS = ("begin", "on_gradient", "end", "combine")
SHARED, KEPT = f"{SERVER_STATE}shared/", "kept@"
"""A method's tensor is named by one of these, its kind, a slash, and its weight's name."""


@dataclass
class Client:
    """Holds one client's round, as a `Method` sees it.

    `weights` maps the name of each weight that the client trains to that weight itself, which
    you may change only in place.
    `shared[kind][name]` and `kept[kind][name]` are tensors like `weights[name]`, for each kind that
    the method declares. Those you may also replace. The client takes `steps` steps at
    `learning_rate`, and this is round `server_round`.
    """

    weights: dict[str, Tensor]
    shared: dict[str, Tensors]
    kept: dict[str, Tensors]
    steps: int
    learning_rate: float
    server_round: int


class Method(Adversarial):
    """A method is an `Objective` with hooks around a client's round.

    By default its loss is `adversarial`.

    Three attributes of the class declare what it holds, and the planner counts them:

    - `shared` names the kinds of tensor that the server holds for each weight, as zeros at first.
      A client gets them with its weights, and sends back what it leaves in `client.shared`.
    - `kept` names the kinds that stay with each client between its rounds, as zeros at first.
    - `copies` is how many more copies of the trained weights it makes at once.
    """

    shared: ClassVar[tuple[str, ...]] = ()
    kept: ClassVar[tuple[str, ...]] = ()
    copies: ClassVar[float] = 0

    def begin(self, client: Client) -> None:
        """Prepare the client's first step. The weights are still the server's."""

    def on_gradient(self, client: Client, name: str, gradient: Tensor) -> Tensor | None:
        """See a weight's gradient before it is clipped. Change it in place, or return another."""
        return None

    def end(self, client: Client) -> None:
        """Finish the round, after the last step and before anything is sent or kept."""

    def combine(self, kind: str, old: Tensor, mean: Tensor, share: float) -> Tensor:
        """On the server, return a shared tensor's new value. The default is the `mean`.

        It comes from this `share` of all the clients, each of which counts the same. A robust
        `aggregation` puts its median or trimmed mean in that place.
        """
        return mean


class Needs(NamedTuple):
    """Holds what a method declares."""

    shared: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    copies: float = 0

    @classmethod
    def of(cls, objective: Objective) -> Self | None:
        _check_hooks(objective)
        if not isinstance(objective, Method):
            return None
        name = type(objective).__name__
        for kinds in (objective.shared, objective.kept):
            if isinstance(kinds, str) or not all(str(kind).isidentifier() for kind in kinds):
                raise FadeError(f'objective: in {name}, write shared and kept like ("control",).')
        return cls(tuple(objective.shared), tuple(objective.kept), objective.copies)

    @property
    def has_tensors(self) -> bool:
        return bool(self.shared or self.kept)

    def bytes(self, module: int, model: int) -> int:
        """Return a client's memory for them, where its module's weights take so many bytes.

        What is shared or kept has a working copy. All that is kept is loaded and saved at once.
        """
        working = len(self.shared) + len(self.kept) + self.copies
        return int((working + len(self.shared)) * module) + 3 * len(self.kept) * model


def _check_hooks(objective: Objective) -> None:
    """Refuse a method that was meant as a hook, and would never be called."""
    kind = type(objective)
    if not isinstance(objective, Method):
        if hasattr(kind, "on_gradient"):
            raise FadeError(f"objective: {kind.__name__} has hooks, so make it a parts.Method.")
        return
    free = [hook for hook in HOOKS if getattr(kind, hook) is getattr(Method, hook)]
    for name, _ in inspect.getmembers(kind, inspect.isfunction):
        if name not in HOOKS and not name.startswith("_") and (hint := did_you_mean(name, free)):
            raise FadeError(f"objective: nothing would call {kind.__name__}.{name}.{hint}")


@dataclass(frozen=True)
class SharedPart(Part):
    """Holds one kind of shared tensor, for each weight of a layer or a head.

    It travels like buffers.
    """

    owner: Part
    kind: str

    @cached_property
    def blanks(self) -> Tensors:
        own = (pair for pair in self.owner.blanks.items() if pair[0] in self.owner.trainable)
        return {f"{SHARED}{self.kind}/{name}": blank for name, blank in own}


def shared_parts(parts: Iterable[Part], kinds: tuple[str, ...]) -> tuple[Part, ...]:
    pairs = ((part, kind) for part in parts for kind in kinds if part.trainable)
    return tuple(SharedPart(f"{kind}@{p.name}", nn.Sequential(), p, kind) for p, kind in pairs)


def is_of_method(name: str) -> bool:
    return name.startswith((SHARED, KEPT))


def combined(method: Method, name: str, old: Tensor, mean: Tensor, share: float) -> Tensor:
    """Return the server's new value of the shared tensor with this name."""
    new = method.combine(name.removeprefix(SHARED).partition("/")[0], old.clone(), mean, share)
    return _checked(method, new, old, "what combine returns")


def _checked(method: Method, tensor: object, like: Tensor, what: str) -> Tensor:
    if not (isinstance(tensor, Tensor) and tensor.shape == like.shape):
        raise FadeError(
            f"objective: in {type(method).__name__}, {what} must be a tensor of its weight's "
            f"shape, {tuple(like.shape)}."
        )
    return tensor.detach().to(like.dtype)


class Running:
    """Runs a method in one client's round. Its hooks run without autograd."""

    @torch.no_grad()
    def __init__(
        self,
        method: Method,
        weights: Tensors,
        tensors: Mapping[str, Tensor],
        steps: int = 1,
        learning_rate: float = 1,
        server_round: int = 1,
    ) -> None:
        """Begin the method's round. Those of its tensors that `tensors` lacks start as zeros."""

        def copies(prefix: str) -> Tensors:
            own = {name: torch.zeros_like(each) for name, each in weights.items()}
            for name in (name for name in own if prefix + name in tensors):
                own[name].copy_(tensors[prefix + name])
            return own

        shared = {kind: copies(f"{SHARED}{kind}/") for kind in method.shared}
        kept = {kind: copies(f"{KEPT}{kind}/") for kind in method.kept}
        self.method, self.weights = method, weights
        self.client = Client(dict(weights), shared, kept, steps, learning_rate, server_round)
        method.begin(self.client)

    @torch.no_grad()
    def on_gradients(self) -> None:
        for name, weights in self.weights.items():
            if weights.grad is not None:
                other = self.method.on_gradient(self.client, name, weights.grad)
                if other is not None:
                    weights.grad.copy_(_checked(self.method, other, weights, "a gradient"))

    @torch.no_grad()
    def end(self) -> Tensors:
        """Return the method's tensors, by the names under which they travel or are kept."""
        method, client = self.method, self.client
        who = f"objective: {type(method).__name__}"
        try:
            method.end(client)
        except Exception as error:  # The planner's trial step has not run this hook.
            if is_out_of_memory(error):
                raise
            raise FadeError(
                f"{who}.end fails: {with_place(error, method.end.__module__)}"
            ) from error
        places = (SHARED, "shared", method.shared), (KEPT, "kept", method.kept)
        for name in (n for n, each in self.weights.items() if client.weights.get(n) is not each):
            raise FadeError(f"{who} replaces client.weights[{name!r}]. Change it with copy_.")
        for _, field, kinds in places:
            for kind in getattr(client, field).keys() ^ set(kinds):
                raise FadeError(f"{who} must list {kind!r} in its `{field}`, and keep it there.")
        tensors = {
            f"{prefix}{kind}/{name}": _checked(
                method, getattr(client, field)[kind].get(name), weights, f"each of client.{field}"
            )
            for prefix, field, kinds in places
            for kind in kinds
            for name, weights in self.weights.items()
        }
        seen = set(map(_place_of, self.weights.values()))
        # An upload is encoded in place, so none may be an alias.
        for name, tensor in tensors.items():
            if (place := _place_of(tensor)) in seen or not tensor.is_contiguous():
                tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
            seen.add(place)
        return tensors


def _place_of(tensor: Tensor) -> int:
    """Return a number that is the same for a tensor's views."""
    return id(tensor.cell) if isinstance(tensor, Paged) else tensor.untyped_storage().data_ptr()


class WithMethod(nn.Sequential):
    """Holds a module to train, with the method that is under way on it."""

    running: Running
