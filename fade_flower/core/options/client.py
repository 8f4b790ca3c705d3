"""All that the core is told about how a client trains."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from pydantic import ConfigDict
from pydantic_core import ErrorDetails

from fade_flower.core.options import topics
from fade_flower.core.options.fields import Scalar, explained, interruptible
from fade_flower.errors import did_you_mean

LEAST_FOR_A_MEDIAN = 3
COLOUR_RADII = {"linf": 8 / 255, "l2": 0.5}


class Sharing(NamedTuple):
    """Says how a federation takes a client's update. The defaults are those of training alone."""

    aggregation: str = "mean"
    trim_share: float = 0
    norms: str = "mean"
    """The setting `norm-sharing`."""
    compression: str = "none"
    has_bases: bool = False
    """Quantised weights go down as their change from the start of the run."""
    is_private: bool = False
    hidden_by: str = ""
    """The setting by which the server sees only sums of updates. Empty if it sees each."""
    has_adaptive_server: bool = False
    """The server's optimiser sets the length of a step, whatever the clients' rate."""
    allocates_steps: bool = False
    round_time: float = 0
    round_traffic: int = 0

    @property
    def sends_changes(self) -> bool:
        """Return whether clients send how far each tensor has moved, in place of the tensor."""
        return self.is_private or bool(self.hidden_by)

    @property
    def quantised_bits(self) -> int:
        return {"int8": 8, "int4": 4}.get(self.compression, 0)

    @property
    def has_dual_norms(self) -> bool:
        """Return whether BatchNorm has separate statistics for clean and attacked images."""
        return self.norms in ("dual", "local-dual")


class Traits(NamedTuple):
    """Holds what training must know of the task. The defaults are those of classifying images."""

    is_classifier: bool = True
    is_padded: bool = False
    """Inputs and features are sequences of any length, padded with zeros, and have no bounds."""
    feature_radius_share: float = 0.4
    """This is a share of the radius on the inputs."""
    size_setting: str = "image-size"


class ClientOptions(topics.Speed, topics.Attacks, topics.Schedule, topics.Training, topics.Seed):
    """Holds the options of one client that trains alone. A federation overrides the properties."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"), extra="forbid", frozen=True
    )

    def written(self) -> dict[str, Scalar]:
        """Return the options as Flower's run config and TOML hold them."""
        with interruptible():
            return self.model_dump(by_alias=True)

    @property
    def sharing(self) -> Sharing:
        return Sharing()

    def plainly_shared(self) -> Self:
        """Return the same options without privacy or compression."""
        return self

    @property
    def traits(self) -> Traits:
        return Traits()

    @property
    def radius(self) -> float:
        return COLOUR_RADII[self.threat] if self.epsilon is None else self.epsilon

    @property
    def training_radius(self) -> float:
        return self.radius if self.train_epsilon is None else self.train_epsilon

    @property
    def most_attack_steps(self) -> int:
        return max(self.attack_steps, self.final_attack_steps)

    @property
    def schedule_length(self) -> int:
        return self.schedule_rounds or 1

    @property
    def augments(self) -> bool | str:
        """Return whether images are cropped and flipped, or the name of the function that changes
        them.
        """
        return False

    @property
    def chooses_loss(self) -> bool:
        """Return whether the planner says, for each budget, if its modules have heads."""
        return self.module_loss == "best"


def error_text(error: ErrorDetails, keys: Iterable[str], otherwise: str) -> str:
    """Return what is wrong with one of these options, and how to mend it."""
    key = str(error["loc"][0]) if error["loc"] else ""
    if error["type"] == "extra_forbidden":
        known = list(keys)
        longer = " or ".join([repr(each) for each in known if each.endswith(f"-{key}")][:3])
        hint = did_you_mean(key, known) or (f" Did you mean {longer}?" if longer else otherwise)
        return f"{key}: no such setting.{hint}"
    reason = explained(error)
    return f"{key}: {reason}" if key else reason
