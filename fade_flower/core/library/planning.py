"""A plan for training a user's model within a budget."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from fade_flower.core.disks import Disk, room_in, scratch_folder
from fade_flower.core.hardware import gpu_of, pick_device
from fade_flower.core.library.layers import Layers
from fade_flower.core.library.recipe import Recipe
from fade_flower.core.options.budgets import parse_budget, size_text
from fade_flower.core.partition import planner
from fade_flower.core.partition.choosing import options_beside, reason
from fade_flower.core.partition.costs import Costs
from fade_flower.core.partition.jobs import job_of, planned_memory
from fade_flower.core.partition.limits import Limits, disk_use
from fade_flower.core.partition.plans import Plan
from fade_flower.core.training.engines import Engines, has_room
from fade_flower.core.training.job import Job
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.recipe import costliest_round
from fade_flower.errors import FadeError


class TrainingPlan:
    """Says how `train` keeps to a budget. It prints as a table.

    `modules` lists the layers of each module, and `memory_bytes` is the modelled peak of a round.
    `way` names [the way to train](memory.md#how-fade-auto-chooses), such as `whole`.
    A `streamed` round takes `disk_bytes` of the disk, and writes `written_bytes` to it.
    """

    def __init__(
        self, layers: Layers, recipe: Recipe, made: Plan, costs: Costs, limits: Limits, folder: Path
    ) -> None:
        self.folder, self._limits = folder, limits
        self.layers, self.recipe, self.way = layers, recipe, made.shown_way.name
        self.modules = [layers.names[span.start : span.stop] for span in made.modules]
        self.device = pick_device(recipe.device)
        self._made, self._costs = made, costs
        self._spans = made.trainable_modules(costs)
        first = costliest_round(recipe)
        jobs = [job_of(costs, made, first, 0, span) for span in self._spans]
        self.disk_bytes, self.written_bytes = disk_use(
            made.own(costs), jobs[0], with_messages=False
        )
        self.memory_bytes = max(planned_memory(costs, job) for job in jobs)
        self.has_room = has_room(made.budget, self.memory_bytes)

    @cached_property
    def engines(self) -> Engines:
        return Engines(self.recipe, self.device)

    def job(self, server_round: int) -> Job:
        """Return the work of a round. The modules take turns."""
        span = self._spans[(server_round - 1) % len(self._spans)]
        job = job_of(self._costs, self._made, server_round, 0, span)
        if job.memory_plan.frozen_weights == "half":  # Reading the model's own takes less still.
            return replace(job, memory_plan=replace(job.memory_plan, frozen_weights="disk"))
        return job

    def __repr__(self) -> str:
        architecture, costs = self.layers.architecture, self._made.own(self._costs)
        rows = [("module", "parameters", "GFLOP a step", "memory", "saves by")]
        rows += [
            (
                architecture.label(span),
                f"{costs.parameters(span):,}",
                f"{costs.flops(span, own) / 1e9:,.2f}",
                size_text(costs.memory(span, own)),
                ", ".join(_savings(own)),
            )
            for span, own in self._made.memory_plan.items()
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = (
            "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), last]).rstrip()
            for name, *numbers, last in rows
        )
        title = f"{architecture.model} on {self._made.budget}, at batch size "
        title += f"{self.recipe.batch_size} on the {'CPU' if costs.gpu is None else 'GPU'}"
        closing = f"Each round trains {self._made.shown_way.trains}. "
        closing += f"It takes up to {size_text(self.memory_bytes)}, as modelled."
        if self.disk_bytes:
            closing += f"\nIt needs {size_text(self.disk_bytes)} in {self.folder}, "
            closing += f"and writes {size_text(self.written_bytes)} a round."
        if not self._made.is_whole and self.recipe.chooses_loss and not self._made.has_given_cut:
            options = options_beside(self._made, self._costs, stop_at_chosen=True)
            closing += f"\n{reason(self._made, options, self._costs, self._limits)}"
        return "\n".join([title, *lines, closing])


def _savings(own: MemoryPlan) -> list[str]:
    used = {
        "streamed": own.streaming,
        f"batches of {own.samples_at_once}": own.samples_at_once,
        f"attack in {own.chunks} pieces": own.chunks > 1,
        "lean": own.sliced,
        f"{own.recomputed} layers recomputed": own.recomputed,
    }
    return [name for name, is_used in used.items() if is_used]


def plan(
    layers: Layers,
    budget: str | int = "full",
    recipe: Recipe | None = None,
    *,
    folder: str | Path | None = None,
) -> TrainingPlan:
    """Find the most accurate way to train that fits a budget. Raises FadeError if none does.

    - `layers` is what `cut` gave.
    - `budget` is the memory that training may take beside the model and the dataset: bytes, a size
      such as `"128MiB"`, or any other [budget](memory.md#budgets), such as `"full"` or
      `"2-modules"`.
    - `recipe` says how to train. The default is `Recipe()`.
    - `folder` is on the disk from which a model is streamed if it does not fit. The default is
      `~/.cache/fade-flower/scratch`. Nothing is left in it.
    """
    recipe = checked(layers, recipe)
    recipe.check_schedule()
    try:
        parsed = parse_budget(f"{budget}B" if isinstance(budget, int) else str(budget))
    except ValueError as error:
        raise FadeError(f"budget: {str(error).rstrip('.')}.".replace("?.", "?")) from None
    costs = Costs(layers.architecture, recipe)
    folder = Path(folder).expanduser().absolute() if folder else scratch_folder()
    limits = Limits(disk=Disk(room_in(folder), holds_messages=False))
    made = planner.plan(parsed, costs.on(gpu_of(pick_device(recipe.device))), limits)
    return TrainingPlan(layers, recipe, made, costs, limits, folder)


def check_layers(layers: Layers) -> None:
    if not isinstance(layers, Layers):
        raise FadeError("layers: give what cut(model, example) returns.")


def checked(layers: Layers, recipe: Recipe | None) -> Recipe:
    """Return the recipe or its default, once both arguments are of the right kind."""
    check_layers(layers)
    if not isinstance(recipe, Recipe | None):
        raise FadeError("recipe: give a Recipe, such as Recipe(epsilon=4 / 255).")
    return recipe or Recipe()
