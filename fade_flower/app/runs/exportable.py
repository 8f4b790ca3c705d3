"""What every format of export starts from, and what it gives."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fade_flower.app.runs.preprocessing import Preprocessing
from fade_flower.core.models.architecture import Architecture, Tensors
from fade_flower.core.seeds import seeded_torch
from fade_flower.errors import FadeError

# As a share of the largest logit. Merging adapters changes the order of sums.
TOLERANCE = 1e-3
FOLDER = "a folder"


class Exported(NamedTuple):
    files: dict[str, bytes]
    """The keys are the files' names in a folder. A lone file has the empty name."""
    code: str
    """Python that loads it."""
    takes: str
    """This describes the model's inputs in words."""


@dataclass(frozen=True)
class Exportable:
    architecture: Architecture
    tensors: Tensors
    model: nn.Module
    """It maps pixels in [0, 1] to logits."""
    classes: tuple[str, ...]
    preprocessing: Preprocessing

    def metadata(self) -> dict[str, str]:
        preprocessing = asdict(self.preprocessing) | {"steps": self.preprocessing.steps()}
        facts = {"classes": self.classes, "preprocessing": preprocessing}
        return {key: json.dumps(value) for key, value in facts.items()}

    def example(self) -> Tensor:
        return torch.zeros(2, *self.architecture.spec.shape)

    @torch.no_grad()
    def check(self, reloaded: Callable[[Tensor], Any]) -> None:
        """Check that the reloaded model gives the run's logits, at another batch size."""
        shape = self.architecture.spec.shape
        pixels = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
        with seeded_torch(0):
            output = reloaded(self.preprocessing.standardised(pixels.clone()))
        with seeded_torch(0):
            expected = self.model(pixels)
        found = output["logits"] if isinstance(output, dict) else getattr(output, "logits", output)
        if not (found - expected).abs().max() <= TOLERANCE * expected.abs().max():
            raise FadeError("once loaded again, it does not give the run's logits.")
