"""What the server asks of one client."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

from fade_flower.core.hardware import Gpu
from fade_flower.core.models.architecture import Architecture, Part, Span, Tensors, blanks_of
from fade_flower.core.models.narrowing import WHOLE, Width
from fade_flower.core.options.client import ClientOptions
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.methods import Needs, shared_parts
from fade_flower.core.training.norms import withheld
from fade_flower.core.training.recipe import RoundRecipe, local_steps
from fade_flower.core.training.ways import HEADS, WAYS
from fade_flower.core.training.ways.way import Way, WayName


@dataclass(frozen=True)
class Job:
    """Says what one client trains in one round, by which recipe and within which memory plan."""

    client: int
    server_round: int
    module: Span
    output_shape: tuple[int, ...]
    recipe: RoundRecipe
    memory_plan: MemoryPlan
    budget: str
    """Messages quote the budget as the user wrote it."""
    width: Width = WHOLE
    group: str = ""
    """A node adds up only the updates of one group."""
    last_round: int = 0
    """The last round in which this client's update was accepted, if it keeps state."""
    calibrates: bool = False
    """Train nothing. Send BatchNorm as this client would use it in a test."""
    steps: int = 0
    """An allocation has chosen so many steps. With 0, the settings decide."""
    clipping_norm: float = 0
    """Differential privacy clips the update to this length."""
    has_own_model: bool = False
    """The tensors that it is sent are for this client alone."""
    way_name: WayName = HEADS.name
    gpu: Gpu | None = None
    """This is the GPU of the device for which the job was planned."""
    limit: int = 0
    """The budget in bytes to which that device holds its GPU, if it has one."""
    stages: tuple["Job", ...] = ()
    """It trains its module as these smaller ones, one after another."""
    needs: Needs | None = None
    """What its objective declares, if that is a method. So only training imports a user's class."""

    @property
    def way(self) -> Way:
        return WAYS[self.way_name]

    @cached_property
    def kind(self) -> Hashable:
        """Return a key that is equal for jobs with the same work, on other examples and rates."""
        stages = tuple(stage.kind for stage in self.stages)
        recipe = self.recipe.without_rates()
        return self.module, self.way_name, self.width, self.memory_plan, recipe, stages

    def local_steps(self, options: ClientOptions, samples: int) -> int:
        return self.steps or local_steps(options, self.server_round, self.client, samples)

    def prefix_parts(self, architecture: Architecture) -> tuple[Part, ...]:
        return architecture.narrowed(self.width).layers[: self.module.start]

    def trained_parts(self, architecture: Architecture) -> tuple[Part, ...]:
        return self.way.trained_parts(self, architecture.narrowed(self.width))

    def suffix_parts(self, architecture: Architecture) -> tuple[Part, ...]:
        return (
            ()
            if self.way.has_heads
            else architecture.narrowed(self.width).layers[self.module.stop :]
        )

    def parts(self, architecture: Architecture) -> tuple[Part, ...]:
        """Return all the parts that the client runs, in that order."""
        kinds = self.prefix_parts, self.trained_parts, self.suffix_parts
        return tuple(part for parts_of in kinds for part in parts_of(architecture))

    def shared_parts(self, architecture: Architecture) -> tuple[Part, ...]:
        """Return the method's tensors that travel beside the module, in both directions."""
        kinds = self.needs.shared if self.needs else ()
        return shared_parts(self.trained_parts(architecture), kinds) if kinds else ()

    def received_parts(self, architecture: Architecture) -> tuple[Part, ...]:
        return self.parts(architecture) + self.shared_parts(architecture)

    def returned_parts(self, architecture: Architecture) -> tuple[Part, ...]:
        return self.trained_parts(architecture) + self.shared_parts(architecture)

    def stored(self, architecture: Architecture) -> frozenset[str]:
        """Return the names of the matrices that it receives, and reads from its disk."""
        if not self.memory_plan.stores:
            return frozenset()
        matrices = frozenset[str]().union(*(part.matrices for part in self.parts(architecture)))
        if not self.memory_plan.streaming:
            return matrices - self.trainable(architecture)
        shared = blanks_of(self.shared_parts(architecture)).items()
        return matrices | {name for name, blank in shared if blank.ndim > 1}

    def message_bytes(self, architecture: Architecture) -> int:
        """Return the bytes that the client receives and holds on the host, at full precision."""
        left_out = self.stored(architecture)
        blanks = (
            pair for part in self.received_parts(architecture) for pair in part.blanks.items()
        )
        return sum(blank.nbytes for name, blank in blanks if name not in left_out)

    def simulated(self, architecture: Architecture) -> "Job":
        """Return the job without the parts of its memory plan that change no result."""
        memory_plan = self.memory_plan.simulated(has_batch_norm=architecture.has_batch_norm)
        stages = tuple(stage.simulated(architecture) for stage in self.stages)
        return replace(self, memory_plan=memory_plan, stages=stages)

    def trainable(self, architecture: Architecture) -> frozenset[str]:
        """Return the names of the weights that it trains, as against frozen ones and buffers."""
        return frozenset(n for part in self.trained_parts(architecture) for n in part.trainable)

    def uploads(self, architecture: Architecture, norm_sharing: str) -> Tensors:
        """Return blanks of all that the client sends back."""
        blanks: Tensors = {}
        for part in self.returned_parts(architecture):
            private = withheld(part, norm_sharing, attacks=self.recipe.attack.radius > 0)
            sent = (part.norms if self.calibrates else part.blanks.keys() - private) - part.frozen
            blanks |= {name: blank for name, blank in part.blanks.items() if name in sent}
        return blanks

    def sent_as(self, name: str) -> str:
        """Return a tensor's name on the way to a node, where different models travel together."""
        if self.has_own_model:
            return f"{self.client}/{name}"
        return name if self.width == WHOLE else f"{self.width.share}/{name}"

    def returned_as(self, name: str) -> str:
        return f"{self.group}/{name}" if self.group else name
