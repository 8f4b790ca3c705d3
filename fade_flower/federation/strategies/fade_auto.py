"""Each client trains in the most accurate way that its memory and its other limits allow.

The preset has the planner choose the way. Modules are dealt as in `fade-exact`.
"""

from fade_flower.core.partition.plans import Plan
from fade_flower.core.training.ways import STREAMED
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.strategies.fade_exact import FadeExact

LIMITS = "round-time", "round-traffic"


class FadeAuto(FadeExact):
    """Each client trains in the most accurate way that fits its budget."""

    def prepare(self, experiment: Experiment) -> None:
        super().prepare(experiment)
        self.require("module-loss", "best", because="it chooses that for each budget")
        reached = max(plan.modules[-1].stop for plan in experiment.plans_in_use)
        if left := experiment.architecture.layers[reached:]:
            limits = (key for key in LIMITS if self.settings.written()[key])
            raise FadeError(
                f"{' and '.join(limits)}: within that, no client can train {left[0].name} or the "
                "layers after it. Raise it, or lower local-steps, or set compression."
            )

    def describe(self, plan: Plan) -> str:
        if plan.way is STREAMED:
            return "the whole model, streamed from the disk"
        if plan.is_whole:
            return "the whole model" + ", which fits with savings" * plan.saves
        loss = "with heads" if plan.way.has_heads else "by the whole model's loss"
        return f"{super().describe(plan)}, {loss}"
