"""The base classes of an objective and an attack of your own. `docs/parts.md` has examples."""

from fade_flower.core.training.attacks import Attack, Ball
from fade_flower.core.training.objectives import Objective, Trainee

__all__ = ["Attack", "Ball", "Objective", "Trainee"]
