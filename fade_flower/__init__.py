"""Federated adversarial training for devices too small to train a model whole.

The public Python API is `run`, `predict`, `load_model` and `FadeError`. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fade_flower.errors import FadeError
from fade_flower.escapes import escape_logs

if TYPE_CHECKING:
    from fade_flower.api import run
    from fade_flower.runs.prediction import predict
    from fade_flower.runs.trained import load_model

__all__ = ["FadeError", "load_model", "predict", "run"]

escape_logs()

# Loaded on first use, so that a device never imports the launcher, nor `fade --help` torch.
_HOMES = {
    "run": "fade_flower.api",
    "load_model": "fade_flower.runs.trained",
    "predict": "fade_flower.runs.prediction",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
