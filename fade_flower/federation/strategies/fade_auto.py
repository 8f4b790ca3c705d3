"""Each client trains in the most accurate way that its memory, and its time, allow.

The preset has the planner choose the way. Modules are dealt as in `fade-exact`.
"""

from fade_flower.core.partition.plans import Plan
from fade_flower.core.training.memory_plan import PLAIN
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.strategies.fade_exact import FadeExact


class FadeAuto(FadeExact):
    """Each client trains in the most accurate way that fits its budget."""

    def prepare(self, experiment: Experiment) -> None:
        super().prepare(experiment)
        self.require("module-loss", "best", because="it chooses that for each budget")
        reached = max(plan.modules[-1].stop for plan in experiment.plans_in_use)
        if left := experiment.architecture.layers[reached:]:
            raise FadeError(
                f"round-time: in {self.settings.round_time:g} seconds, no client can train "
                f"{left[0].name} or the layers after it. Raise it, or lower local-steps."
            )

    def describe(self, plan: Plan) -> str:
        if plan.is_whole:
            saves = set(plan.memory_plan.values()) != {PLAIN}
            return "the whole model" + ", which fits with savings" * saves
        loss = "with heads" if plan.way.has_heads else "by the whole model's loss"
        return f"{super().describe(plan)}, {'all in turn, ' * plan.way.trains_all}{loss}"
