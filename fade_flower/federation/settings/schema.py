"""The settings as one model: the defaults that depend on others, and what follows from them."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

from pydantic import (
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from fade_flower.core.options import values
from fade_flower.core.options.client import ClientOptions, Sharing, Traits, error_text
from fade_flower.core.options.fields import (
    Scalar,
)
from fade_flower.errors import FadeError
from fade_flower.federation.settings import presets, tasks, topics
from fade_flower.federation.settings.choices import (
    GIVEN_SPLITS,
    GREY_DATASETS,
    GUARD_STEPS,
    OWN_DATASETS,
    SPLITS,
)
from fade_flower.federation.settings.clashes import clashes
from fade_flower.federation.settings.recipes import with_recipe
from fade_flower.federation.settings.removed import REMOVED, former_defaults, without_removed

if TYPE_CHECKING:
    from fade_flower.federation.task import Task


GREY_RADII = {"linf": 0.15, "l2": 1.0}


# Pydantic lists the fields of the last base first.
class Settings(
    topics.Output,
    topics.Traffic,
    topics.Devices,
    topics.Speed,
    topics.Privacy,
    topics.Energy,
    topics.Evaluation,
    topics.Attacks,
    topics.Schedule,
    topics.Training,
    topics.Model,
    topics.Data,
    topics.Averaging,
    topics.Federation,
    tasks.TaskSettings,
    ClientOptions,
):
    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: Mapping[str, object]) -> Mapping[str, object]:
        """Fill in the defaults that depend on the attack, task, model, strategy or optimiser."""
        given = without_removed(given)
        if ":" not in str(given.get("strategy")):  # A shipped strategy goes by its own name.
            given = {**given, "parent-strategy": ""}
        task = {k: v for k, v in tasks.task_defaults(given).items() if values.is_auto(given.get(k))}
        return with_recipe({"strategy": presets.default_strategy(given), **given, **task}, DEFAULTS)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        for clash in clashes(self):
            raise ValueError(clash)
        return self

    @classmethod
    def read(cls, given: Mapping[str, object]) -> Self:
        """Validate the settings, or raise one FadeError that names every wrong one."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise FadeError("\n".join(map(_explain, error.errors()))) from None

    @property
    def sharing(self) -> Sharing:
        # Fresh weights are not worth a base's bytes, so theirs is zero.
        is_trained = self.is_pretrained or bool(self.start_weights)
        is_quantised = self.compression.startswith("int")
        return Sharing(
            aggregation=self.aggregation,
            trim_share=self.trim_share,
            norms=self.norm_sharing,
            compression=self.compression,
            has_bases=is_quantised and is_trained and self.trainable != "lora",
            is_private=self.is_private,
            hidden_by=self.hidden_by,
            has_adaptive_server=self.server_optimizer != "sgd",
            allocates_steps=self.allocation != "none",
            round_time=self.round_time,
            round_traffic=self.round_traffic,
        )

    def plainly_shared(self) -> Self:
        off = {"dp_noise_multiplier": 0, "dp_epsilon": 0, "secure_aggregation": False}
        return self.model_copy(update={**off, "encryption": "none", "compression": "none"})

    @property
    def traits(self) -> Traits:
        return self.task.traits

    @property
    def radius(self) -> float:
        is_grey = self.epsilon is None and self.dataset in GREY_DATASETS
        return GREY_RADII[self.threat] if is_grey else super().radius

    @property
    def most_attack_steps(self) -> int:
        return max(super().most_attack_steps, GUARD_STEPS * self.collapse_guard)

    @property
    def augments(self) -> bool | str:
        return self.dataset in ("cifar10", "cifar100") if self.augment is None else self.augment

    @property
    def data_is_on_devices(self) -> bool:
        return self.dataset in OWN_DATASETS and not self.data_dir

    @property
    def has_own_images(self) -> bool:
        """Return whether the data is the user's, as against a published dataset."""
        return self.dataset in OWN_DATASETS or self.loads_dataset

    @property
    def loads_dataset(self) -> bool:
        """Return whether a function or Hugging Face's library gives the examples."""
        return ":" in self.dataset

    @property
    def data_place(self) -> str:
        """Return what the cache and messages call the user's data."""
        options = self.dataset_options and f" ({self.dataset_options})"
        return self.dataset + options if self.loads_dataset else self.data_dir

    @property
    def data_gives_split(self) -> bool:
        return self.split in GIVEN_SPLITS

    @property
    def has_partitioner(self) -> bool:
        return self.split not in SPLITS

    @property
    def reads_clients(self) -> bool:
        """Return whether the data says whose each image is, and the split goes by that or may do
        so.
        """
        has_column = (self.dataset == "table" or self.loads_dataset) and bool(self.client_column)
        return self.data_gives_split or (has_column and self.has_partitioner)

    @property
    def schedule_length(self) -> int:
        return self.schedule_rounds or self.num_server_rounds

    @property
    def has_library_model(self) -> bool:
        return self.model.partition(":")[0] in values.LIBRARIES

    @property
    def is_pretrained(self) -> bool:
        return self.has_library_model and self.pretrained is not False

    @property
    def is_personal(self) -> bool:
        """Return whether each client has a model of its own, tested on its own held-out images."""
        return self.keeps_norms or self.sharing.has_dual_norms

    @property
    def keeps_norms(self) -> bool:
        """Return whether BatchNorm's scale and shift stay on each client."""
        return self.norm_sharing in ("local", "local-dual")

    @property
    def preset(self) -> str:
        """Return the name of the strategy whose defaults and task hold."""
        return self.parent_strategy or self.strategy

    @property
    def task(self) -> "Task":
        return tasks.task_of(self.preset, self.modality)

    @property
    def keeps_state(self) -> bool:
        """Return whether each client keeps something between its rounds."""
        return self.keeps_norms or self.task.keeps_state

    @property
    def is_private(self) -> bool:
        return bool(self.dp_noise_multiplier or self.dp_epsilon)

    @property
    def is_encrypted(self) -> bool:
        return self.encryption != "none"

    @property
    def hidden_by(self) -> str:
        """Return the setting by which the server sees only sums, or "" if it sees each update."""
        return "encryption" if self.is_encrypted else "secure-aggregation" * self.secure_aggregation

    @property
    def withdrawn_clients(self) -> frozenset[int]:
        return frozenset(int(word) for word in self.withdrawn.split(",") if word)

    @property
    def least_updates(self) -> int:
        """Return how many updates a round needs in order to count.

        Under DP no client may decide for another.
        """
        return 0 if self.is_private else max(1, self.min_replies)

    def replies_awaited(self, asked: int) -> int:
        """Return how many replies a round of devices waits for, even past `round-deadline`."""
        return 0 if self.is_private else self.min_replies or math.ceil(asked / 2)

    def validates(self, server_round: int) -> bool:
        is_due = self.evaluate_every > 0 and server_round % self.evaluate_every == 0
        return is_due or server_round == self.num_server_rounds

    def keeps(self, server_round: int) -> bool:
        return self.keep_every > 0 and server_round % self.keep_every == 0

    def resolved(self) -> Self:
        """Pin what depends on other settings, so that extending the run cannot move it."""
        pinned = {"epsilon": self.radius, "schedule_rounds": self.schedule_length}
        return self.model_copy(update=pinned)


FIELDS = {str(field.alias): field for field in Settings.model_fields.values()}
DEFAULTS: dict[str, Scalar] = {key: field.default for key, field in FIELDS.items()}


def edited(config: Mapping[str, object]) -> dict[str, object]:
    """Return what an app's `pyproject.toml` has changed from the defaults."""
    former = former_defaults(config)
    return {k: v for k, v in config.items() if v not in (DEFAULTS.get(k), former.get(k))}


def _explain(error: ErrorDetails) -> str:
    key = str(error["loc"][0]) if error["loc"] else ""
    if key in REMOVED:
        return f"{key}: this setting was removed. {REMOVED[key]}."
    return error_text(error, FIELDS, " The manual's page Settings lists them all.")
