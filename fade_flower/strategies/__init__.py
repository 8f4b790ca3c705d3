"""Flower strategies, one to a file."""

from fade_flower.strategies.fade import Fade
from fade_flower.strategies.modular import ModularStrategy

BY_NAME: dict[str, type[ModularStrategy]] = {"fade": Fade}

__all__ = ["BY_NAME", "Fade", "ModularStrategy"]
