"""Models from timm, torchvision and transformers.

Only `describe` and `weights` may reach a hub. From a description, `create` works offline.
"""

from fade_flower.core.models.libraries.base import Description, Library, Weights, quiet
from fade_flower.core.models.libraries.from_timm import Timm
from fade_flower.core.models.libraries.from_torchvision import Torchvision
from fade_flower.core.models.libraries.from_transformers import Transformers

__all__ = [
    "LIBRARIES",
    "Description",
    "Library",
    "Timm",
    "Torchvision",
    "Transformers",
    "Weights",
    "quiet",
]

LIBRARIES: dict[str, type[Library]] = {"timm": Timm, "torchvision": Torchvision, "hf": Transformers}
