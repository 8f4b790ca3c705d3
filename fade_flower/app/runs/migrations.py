"""This is the one file that knows how the run folders of earlier formats differ from today's.

A folder is migrated in memory as it is read, so reading needs no right to write. On disk it takes
today's format when its settings are next written: config.toml first, and then the format in
summary.json. A kill between the two leaves a migrated config under the earlier format, so a
migration must leave what it has already migrated as it is.

A migrated run keeps the behaviour that it began with, even where a default has changed since, and
so does a new run from its config.toml. Its summary may lack newer keys.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from fade_flower.core.options.sources import with_plain_keys
from fade_flower.core.options.values import options
from fade_flower.federation.settings.presets import PRESETS

if TYPE_CHECKING:
    from fade_flower.core.models.architecture import Tensors

FORMAT_VERSION = 3
"""The second keeps frozen weights apart. The third has the settings below at other defaults."""
UNMARKED_FORMAT = 2
"""A comparison's small file for a run is of this format if it names none."""

Stored = dict[str, object]

# A stored run names every setting of its time. These say what it did before a setting existed,
# where that is not the setting's default.
AS_BEFORE: Stored = {
    "gradient-clip": 0,
    "modality": "images",
    "hold-out": "position",
    "recipe": "textbook",
    "server-optimizer": "sgd",
    "server-learning-rate": 1,
    "final-attack-steps": 0,
    "collapse-guard": False,
    "bfloat16-update": False,
}

N_MODULES = re.compile(r"(?<=:)(\d+)-modules")


def migrated_summary(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return the summary with the keys that today's would have."""
    was_under_pgd = summary.get("attack") == "pgd-20"
    return {**({"pgd_accuracy": summary["robust_accuracy"]} if was_under_pgd else {}), **summary}


def migrated_settings(
    stored: Mapping[str, object], version: int, partitions: Mapping[str, list[str]] | None = None
) -> Stored:
    """Return the settings under which today's code does what a run of this format did."""
    settings = AS_BEFORE | dict(stored)
    if settings.pop("half-transfer", False):
        settings["compression"] = "float16"
    # The summary names the layers that this gave, and a stored run keeps those.
    settings.pop("merge-frozen-layers", None)
    if settings.get("objective") == "fade_flower.strategies.calfat:Calibrated":
        settings["objective"] = PRESETS["calfat"]["objective"]
    if version < 3 and _read_image_files(settings):
        settings.setdefault("decoder", "pillow")
    if version < 3 and "budgets" in settings:
        meant = partial(_meant_by_n_modules, settings, partitions or {})
        settings["budgets"] = N_MODULES.sub(meant, str(settings["budgets"]))
    if version < 3 and str(settings.get("strategy")).startswith("flwr."):
        given = options(str(settings.get("strategy-options", "")))
        if given.pop("eta_l", None) is not None:  # It had no effect, and is now refused.
            settings |= with_plain_keys({"strategy-options": given}, "")
    return settings


def _read_image_files(settings: Stored) -> bool:
    is_own = settings.get("dataset") in ("folder", "table") and settings["modality"] != "text"
    return is_own and not str(settings.get("data-dir")).lower().endswith(".npz")


def can_be_repeated(stored: Mapping[str, object]) -> bool:
    """Return whether a new run can take these stored settings.

    A new run cannot have merged layers, so a config that asks for them is left to be refused.
    """
    return not stored.get("merge-frozen-layers")


def _meant_by_n_modules(
    settings: Stored, partitions: Mapping[str, list[str]], budget: re.Match[str]
) -> str:
    """Return today's name for it. It was bytes to fade-auto, and fade-plus could cut it finer."""
    if settings.get("module-loss") == "best":
        return f"memory-of-{budget[0]}"
    if len(modules := partitions.get(budget[0], [])) > int(budget[1]):
        return "cuts=" + "+".join(label.rpartition("..")[2] for label in modules[:-1])
    return budget[0]


def migrated_checkpoint(tensors: "Tensors", strategy: str) -> "Tensors":
    """Return a checkpoint in today's form.

    FedProphet's stage once had seven numbers and no best model, so its best score is void.
    """
    stage = tensors.get("server@stage")
    if strategy != "fedprophet" or stage is None or len(stage) != 7:
        return tensors
    *start, _, stale_rounds = stage.tolist()
    return tensors | {"server@stage": stage.new_tensor([*start, 0, stale_rounds, 1])}
