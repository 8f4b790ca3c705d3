"""Federated adversarial training for devices too small to train a model whole.

The public Python API is `__all__`, with `fade_flower.parts` and `fade_flower.strategies`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fade_flower.errors import FadeError
from fade_flower.escapes import escape_logs

if TYPE_CHECKING:
    from fade_flower.app.api import run
    from fade_flower.app.cli.comparing import compare
    from fade_flower.app.evaluating import evaluate
    from fade_flower.app.runs.prediction import predict
    from fade_flower.app.runs.trained import load_model
    from fade_flower.app.serving.client import shipped_client_app
    from fade_flower.app.serving.server import shipped_server_app
    from fade_flower.core.library.evaluating import Evaluation
    from fade_flower.core.library.layers import Layers, cut
    from fade_flower.core.library.planning import TrainingPlan, plan
    from fade_flower.core.library.recipe import Recipe
    from fade_flower.core.library.training import train
    from fade_flower.federation.own_app.client import client_app
    from fade_flower.federation.own_app.server import strategy

__all__ = [
    "Evaluation", "FadeError", "Layers", "Recipe", "TrainingPlan", "client_app", "compare", "cut",
    "evaluate", "load_model", "plan", "predict", "run", "shipped_client_app", "shipped_server_app",
    "strategy", "train",
]  # fmt: skip

escape_logs()

# Loaded on first use, so that a device never imports the launcher, nor `fade --help` torch.
_HOMES = {
    **dict.fromkeys(("cut", "Layers"), "fade_flower.core.library.layers"),
    **dict.fromkeys(("plan", "TrainingPlan"), "fade_flower.core.library.planning"),
    "Recipe": "fade_flower.core.library.recipe",
    "train": "fade_flower.core.library.training",
    "evaluate": "fade_flower.app.evaluating",
    "Evaluation": "fade_flower.core.library.evaluating",
    "strategy": "fade_flower.federation.own_app.server",
    "client_app": "fade_flower.federation.own_app.client",
    "compare": "fade_flower.app.cli.comparing",
    "run": "fade_flower.app.api",
    "shipped_client_app": "fade_flower.app.serving.client",
    "shipped_server_app": "fade_flower.app.serving.server",
    "load_model": "fade_flower.app.runs.trained",
    "predict": "fade_flower.app.runs.prediction",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
