"""The base classes of an objective and an attack of your own. `docs/parts.md` has examples."""

from fade_flower.training.objectives import Objective, Trainee
from fade_flower.training.pgd import Attack, Ball

__all__ = ["Attack", "Ball", "Objective", "Trainee"]
