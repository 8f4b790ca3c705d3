"""A method on the client: an objective that also has the weights, state and tensors of its own."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from fade_flower.core.models.architecture import SERVER_STATE, Part, Tensors
from fade_flower.core.training.objectives import Adversarial, Objective
from fade_flower.errors import FadeError

SHARED, KEPT = f"{SERVER_STATE}shared/", "kept@"
"""A method's tensor is named by one of these, its kind, a slash, and its weight's name."""


@dataclass
class Client:
    """One client's round, as a `Method` sees it.

    `weights` maps the name of each weight that the client trains to that weight itself.
    `shared[kind][name]` and `kept[kind][name]` are tensors like `weights[name]`, for each kind that
    the method declares. Change them in place or replace them. The client takes `steps` steps at
    `learning_rate`, and this is round `server_round`.
    """

    weights: dict[str, Tensor]
    shared: dict[str, Tensors]
    kept: dict[str, Tensors]
    steps: int
    learning_rate: float
    server_round: int


class Method(Adversarial):
    """An `Objective` with hooks around a client's round. By default its loss is `adversarial`.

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

    def on_gradient(self, client: Client, name: str, gradient: Tensor) -> None:
        """Read a weight's gradient, or change it in place, before a step clips and follows it."""

    def end(self, client: Client) -> None:
        """Finish the round, after the last step and before anything is sent or kept."""

    def combine(self, kind: str, old: Tensor, mean: Tensor, share: float) -> Tensor:
        """On the server, return a shared tensor's new value. The default is the `mean`.

        That is the plain mean of what came back, from this `share` of all the clients.
        """
        return mean


class Needs(NamedTuple):
    """What a method declares."""

    shared: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    copies: float = 0

    @classmethod
    def of(cls, objective: Objective) -> Self | None:
        if not isinstance(objective, Method):
            return None
        name = type(objective).__name__
        for kinds in (objective.shared, objective.kept):
            if isinstance(kinds, str) or not all(str(kind).isidentifier() for kind in kinds):
                raise FadeError(f'objective: in {name}, write shared and kept like ("control",).')
        return cls(tuple(objective.shared), tuple(objective.kept), objective.copies)

    def bytes(self, module: int, model: int) -> int:
        """Return a client's memory for them, where its module's weights take so many bytes.

        What is shared or kept has a working copy. All that is kept is loaded and saved at once.
        """
        working = len(self.shared) + len(self.kept) + self.copies
        return int((working + len(self.shared)) * module) + 3 * len(self.kept) * model


@dataclass(frozen=True)
class SharedPart(Part):
    """One kind of shared tensor, for each weight of a layer or a head. It travels like buffers."""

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
    """A method in one client's round. Its hooks run without autograd."""

    @torch.no_grad()
    def __init__(
        self,
        method: Method,
        modules: Iterable[nn.Module],
        tensors: Mapping[str, Tensor],
        steps: int = 1,
        learning_rate: float = 1,
        server_round: int = 1,
    ) -> None:
        """What `tensors` lacks of the method's starts as zeros."""
        named = (pair for module in modules for pair in module.named_parameters())
        weights: Tensors = {name: each for name, each in named if each.requires_grad}

        def copies(prefix: str) -> Tensors:
            own = {name: torch.zeros_like(each) for name, each in weights.items()}
            for name in (name for name in own if prefix + name in tensors):
                own[name].copy_(tensors[prefix + name])
            return own

        shared = {kind: copies(f"{SHARED}{kind}/") for kind in method.shared}
        kept = {kind: copies(f"{KEPT}{kind}/") for kind in method.kept}
        self.method = method
        self.client = Client(weights, shared, kept, steps, learning_rate, server_round)
        method.begin(self.client)

    @torch.no_grad()
    def on_gradients(self) -> None:
        for name, weights in self.client.weights.items():
            if weights.grad is not None:
                self.method.on_gradient(self.client, name, weights.grad)

    @torch.no_grad()
    def end(self) -> Tensors:
        """Return the method's tensors, by the names under which they travel or are kept."""
        method, client = self.method, self.client
        method.end(client)
        places = (SHARED, "shared", method.shared), (KEPT, "kept", method.kept)
        return {
            f"{prefix}{kind}/{name}": _checked(
                method, getattr(client, field)[kind].get(name), weights, f"each of client.{field}"
            )
            for prefix, field, kinds in places
            for kind in kinds
            for name, weights in client.weights.items()
        }


class WithMethod(nn.Sequential):
    """A module to train, with the method that is under way on it."""

    running: Running
