"""What the local update does around its module, found by running it on a stand-in for one.

So any objective, attack and optimiser is planned as it is written. `costs.py` puts in what each
pass through a real module takes.
"""

import math
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fade_flower.core.data.batches import Batch
from fade_flower.core.models.architecture import META
from fade_flower.core.options.own_code import with_place
from fade_flower.core.partition.tracing import Trace
from fade_flower.core.seeds import seeded_torch
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.methods import Method, Running, WithMethod
from fade_flower.core.training.objectives import objective_for
from fade_flower.core.training.optimisers import optimiser_for
from fade_flower.core.training.recipe import RoundRecipe
from fade_flower.core.training.update import Update
from fade_flower.errors import FadeError


class Call(NamedTuple):
    """Describes one pass through the module."""

    trains: bool
    """Its weights get a gradient."""
    to_inputs: bool
    """Its inputs get a gradient."""
    batch: int


class Moment(NamedTuple):
    running: Call | None
    is_backward: bool
    waiting: tuple[Call, ...]
    """Earlier passes, whose activations are kept for a backward pass."""
    has_gradients: bool


@dataclass
class Profile:
    moments: dict[Moment, int] = field(default_factory=dict)
    """Each moment has the most bytes that the update's own tensors then take."""
    calls: Counter[Call] = field(default_factory=Counter)
    flops: int = 0
    """Outside the module."""
    is_second_order: bool = False


class _StandIn(nn.Module):
    def __init__(self, classes: int, device: torch.device, least: tuple[int, int]) -> None:
        """Make a stand-in for a module.

        A pass counts as at `least` so many samples, in eval mode and in training.
        """
        super().__init__()
        self.weight, self.classes = nn.Parameter(torch.zeros((), device=device)), classes
        self.trace, self.profile, self.has_gradients = Trace(), Profile(), False
        self.least = least
        self.graphs = weakref.WeakKeyDictionary[torch.UntypedStorage, Call]()

    def forward(self, inputs: Tensor) -> Tensor:
        trains = self.weight.requires_grad and torch.is_grad_enabled()
        to_inputs = inputs.requires_grad and torch.is_grad_enabled()
        call = Call(trains, to_inputs, max(len(inputs), self.least[trains]))
        logits: Tensor = _Pass.apply(self, call, (len(inputs), self.classes), inputs, self.weight)
        return logits

    def note(self, call: Call | None, graph: Tensor | None = None) -> None:
        """Note this pass, forward or through its `graph`, and the worst moment since the last."""
        own = None if graph is None else graph.untyped_storage()
        waiting = tuple(each for storage, each in self.graphs.items() if storage is not own)
        moments = self.profile.moments
        for running, size in ((None, self.trace.peak), (call, self.trace.live)):
            moment = Moment(running, own is not None, waiting, self.has_gradients)
            moments[moment] = max(size, moments.get(moment, 0))
        self.trace.peak = 0


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, module: _StandIn, call: Call, shape: Any, inputs: Tensor, weight: Tensor
    ) -> Tensor:
        module.note(call)
        module.profile.calls[call] += 1
        if call.trains or call.to_inputs:  # Autograd frees the marker when it would the graph.
            module.graphs[(marker := inputs.new_empty(1)).untyped_storage()] = call
            ctx.save_for_backward(marker, inputs)
        ctx.module, ctx.call = module, call
        return torch.randn(shape, device=inputs.device)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        module, call, (marker, inputs) = ctx.module, ctx.call, ctx.saved_tensors
        module.note(call, marker)
        module.has_gradients |= call.trains
        if torch.is_grad_enabled():  # This pass has a graph too, at most twice as large.
            module.profile.is_second_order = True
            half = _Pass.apply(module, call, gradients[0].shape, gradients[0], module.weight)
            to_inputs = _Pass.apply(module, call, inputs.shape, half, module.weight)
        else:
            to_inputs = torch.randn_like(inputs) if ctx.needs_input_grad[3] else None
        return None, None, None, to_inputs, torch.zeros_like(module.weight)


class _FirstChunk(Update):
    """Attacks only the first piece of a batch, since the others take no more memory."""

    def chunks(self, *batches: Tensor) -> Iterator[tuple[Tensor, ...]]:
        yield next(super().chunks(*batches))


def profile(
    recipe: RoundRecipe,
    shape: tuple[int, ...],
    classes: int,
    chunks: int,
    names: tuple[str, ...] = (),
) -> Profile:
    """Profile one step on a batch of this shape, or raise FadeError if the user's parts fail.

    A method finds a single number under each of the `names` of the model's weights.
    """
    try:
        return _profile_on(META, recipe, shape, classes, chunks, names)
    except FadeError:
        raise
    except Exception:  # Its course may depend on values, so it is given random ones.
        try:
            with seeded_torch(0):
                return _profile_on(torch.device("cpu"), recipe, shape, classes, chunks, names)
        except FadeError:
            raise
        except Exception as error:
            parts = {"objective": recipe.objective.name, "attack": recipe.attack.method.name}
            own = {key: name for key, name in parts.items() if ":" in name} or parts
            places = (with_place(error, name.partition(":")[0]) for name in own.values())
            who = " or ".join(f"{key}: {name}" for key, name in own.items())
            hint = "\nThere, each weight is a single number." * bool(names)
            raise FadeError(f"{who} failed in a trial step: {max(places, key=len)}{hint}") from None


def _profile_on(
    device: torch.device,
    recipe: RoundRecipe,
    shape: tuple[int, ...],
    classes: int,
    chunks: int,
    names: tuple[str, ...],
) -> Profile:
    # A part that picks samples by their values might pick them all.
    least = (0, 0) if device == META else (math.ceil(shape[0] / chunks), shape[0])
    module = _StandIn(classes, device, least)
    trainee = nn.Sequential(module)
    if isinstance(method := objective_for(recipe.objective), Method):
        trainee = WithMethod(module)
        trainee.running = Running(method, dict.fromkeys(names, module.weight), {})
    update = _FirstChunk(trainee, recipe, MemoryPlan(chunks))
    batch = Batch(torch.rand(shape, device=device), torch.randint(classes, shape[:1]).to(device), 0)
    with module.trace:
        update.take_step(batch)
        module.note(None)
    if not module.has_gradients:
        raise FadeError(
            f"objective: the loss of {recipe.objective.name} gives the weights no gradient."
        )
    return replace(module.profile, flops=module.trace.flops)


def optimiser_copies(recipe: RoundRecipe) -> int:
    """Return how many times the trainable weights the optimiser takes, beside their gradient."""
    module = nn.Sequential(nn.ParameterList([weights := nn.Parameter(torch.zeros(2**12))]))
    weights.grad = torch.zeros_like(weights)
    with Trace() as trace:
        try:
            optimiser_for(module, replace(recipe, head_decay=None)).step(recipe.learning_rate)
        except FadeError:
            raise
        except Exception as error:
            place = with_place(error, recipe.optimiser.partition(":")[0])
            raise FadeError(
                f"optimizer: {recipe.optimiser} failed in a trial step: {place}"
            ) from None
    return int(trace.peak // weights.nbytes)
