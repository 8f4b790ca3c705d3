"""How a client trains, as a program states it."""

from collections.abc import Mapping
from typing import Any

from pydantic import PrivateAttr, ValidationError

from fade_flower.core.options.choices import Held
from fade_flower.core.options.clashes import training_clashes
from fade_flower.core.options.client import ClientOptions, error_text
from fade_flower.core.options.defaults import filled_in, for_the_optimiser
from fade_flower.core.options.sources import with_plain_keys
from fade_flower.core.training.attacks import Attack
from fade_flower.core.training.objectives import Objective
from fade_flower.core.training.optimisers import Optimizer
from fade_flower.errors import FadeError

ALONE = {
    "objective": "adversarial",
    "module-loss": "best",
    "attack-on": "pixels",
    "attack-steps": 3,  # A single step would need a run's guard against collapse.
    "final-attack-steps": 0,
    "local-steps": 4,
    "local-steps-decay": 1,
    "batch-size": 32,
    "proximal-mu": 0,
    "output-decay": 0,
    "logit-adjustment": 0,
}
WITHOUT_SCHEDULE = {"learning-rate-schedule": "constant", "epsilon-ramp": 0}
OF_A_SCHEDULE = {*WITHOUT_SCHEDULE, "learning-rate-warmup", "learning-rate-decay", "epsilon-delay"}
OF_A_SCHEDULE |= {"final-attack-steps", "local-steps-decay", "attack-steps-decay"}
OF_FEATURES = {"feature-epsilon", "feature-step-size"}
PARTS = {"objective": Objective, "attack": Attack, "optimizer": Optimizer}
SHOWN = ("attack-steps", "local-steps", "batch-size", "learning-rate", "gradient-clip", "momentum")
# What torch and Flower call these.
USUAL_NAMES = {"lr": "learning_rate", "eps": "epsilon", "epochs": "local_epochs"}
USUAL_NAMES |= dict.fromkeys(("fraction-train", "min-train-nodes"), "clients_per_round")
USUAL_NAMES |= {"min-available-nodes": "num_clients"}


def check_usual_names(given: Mapping[str, object]) -> None:
    for key in sorted(given.keys() & USUAL_NAMES.keys()):
        raise FadeError(f"{key.replace('-', '_')}: here, give {USUAL_NAMES[key]} in its place.")


class Recipe(ClientOptions):
    """Says how to train: the attack, the loss, the optimiser and their schedule.

    Its keywords are [settings](settings.md), with underscores. They are those under Training,
    Schedules and Attacks but for `recipe`, `collapse_guard` and `head`, and also `seed`, `device`,
    `fast_path`, `bfloat16_attack`, `bfloat16_update` and `cuda_graphs`. `objective`, `attack` and
    `optimizer` also take an object, and `objective_options` and `attack_options` a dict.

    What you leave out is up to the strategy. Without one, a round takes 4 clipped steps of SGD at
    the rate 0.25 and batch size 32, under PGD-3 at radius 8/255. It follows a schedule only with
    `schedule_rounds`.
    """

    _given: dict[str, object] = PrivateAttr()

    def __init__(self, **settings: Any) -> None:
        given = with_plain_keys(settings, "Recipe")
        check_usual_names(given)
        given |= {key: name.thing for key, name in given.items() if isinstance(name, Held)}
        held = {key: Held.of(given[key]) for key in PARTS if isinstance(given.get(key), PARTS[key])}
        for key in PARTS.keys() & given.keys() - held.keys():
            if not isinstance(given[key], str):
                raise FadeError(
                    f"{key}: give a name, or an instance of parts.{PARTS[key].__name__}."
                )
        for key in (key for key in held if given.get(f"{key}-options")):
            raise FadeError(f"{key}-options: the {key} is an object, so give them to its class.")
        given |= held
        is_scheduled = given.get("schedule-rounds") or "learning-rate-decay" in given
        filled = filled_in(given, {} if is_scheduled else WITHOUT_SCHEDULE)
        if given.get("attack-on") == "features" or given.keys() & OF_FEATURES:
            filled = filled_in(filled, {"attack-on": "features", "module-loss": "head"})
        if given.get("attack") == "n-fgsm":
            filled = filled_in(filled, {"attack-steps": 1})
        filled = filled_in(filled, ALONE)
        fields: dict[str, Any] = filled_in(filled, for_the_optimiser(filled))
        try:
            super().__init__(**fields)
        except ValidationError as error:
            keys = [str(field.alias) for field in type(self).model_fields.values()]
            otherwise = " The manual's Python API says which Recipe takes."
            texts = (error_text(each, keys, otherwise) for each in error.errors())
            raise FadeError("\n".join(texts)) from None
        for clash in training_clashes(self):
            raise FadeError(f"{clash.rstrip('.')}{'.' * (not clash.endswith('?'))}")
        vars(self).update(held)  # Validation has made plain text of them.
        self._given = given

    def __repr__(self) -> str:
        shown = {key: self.written()[key] for key in SHOWN} | {"epsilon": self.radius} | self._given
        given = (f"{key.replace('-', '_')}={value!r}" for key, value in shown.items())
        return f"Recipe({', '.join(given)})"

    __str__ = __repr__

    @property
    def given(self) -> dict[str, object]:
        """Return the settings that the program has chosen."""
        return dict(self._given)

    def check_schedule(self) -> None:
        """Refuse a schedule without a length, where no strategy gives it that of its run."""
        is_off = {**WITHOUT_SCHEDULE, "local-steps-decay": 1, "attack-steps-decay": 1}
        for key in () if self.schedule_rounds else sorted(OF_A_SCHEDULE & self._given.keys()):
            if self._given[key] != is_off.get(key, 0):
                raise FadeError(f"{key}: it needs schedule_rounds, the number of rounds to come.")
