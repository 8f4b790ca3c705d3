"""The base classes of a loss, a method, an attack, an optimiser and a logger."""

from fade_flower.core.logger import Logger
from fade_flower.core.training.attacks import Attack, Ball
from fade_flower.core.training.methods import Client, Method
from fade_flower.core.training.objectives import Objective, Trainee
from fade_flower.core.training.optimisers import Optimizer

__all__ = ["Attack", "Ball", "Client", "Logger", "Method", "Objective", "Optimizer", "Trainee"]
