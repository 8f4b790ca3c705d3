"""An approved bundle has to list each setting that names code, a model, a file or a column."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from fade_flower.core.training.job import Job
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.own_names import chosen_columns, is_outside, outside_settings


@dataclass(frozen=True)
class Approved:
    config: str
    """The bundle's own settings, as JSON. Empty on a node that `fade join` did not start."""

    def check(
        self, settings: Settings, jobs: Iterable[Job] = (), reads_files: bool = False
    ) -> None:
        if not self.config:
            return
        asked = [*outside_settings(settings.written()).items(), *_named_in(jobs)]
        asked += [("data-dir", settings.data_dir)] if reads_files and settings.data_dir else []
        if reads_files and settings.loads_dataset:
            raise _refusal("dataset", settings.dataset)
        for key, value in asked:
            if value != self._listed(key):
                raise _refusal(key, value)
        self.check_columns(settings.written())

    def check_columns(self, config: Mapping[str, object]) -> None:
        """Refuse columns that the bundle does not list, before the device reads its table."""
        if self.config:
            listed = chosen_columns(json.loads(self.config))
            for key, name in chosen_columns(config).items() - listed.items():
                raise _refusal(key, name)

    def _listed(self, key: str) -> object:
        """Return the bundle's value for a key, as the setting would read it."""
        config = json.loads(self.config)
        own = {name: config[name] for name in (key, "model") if name in config}
        return Settings.read(own | {"dataset": "folder"}).written()[key]


def _refusal(key: str, value: object) -> FadeError:
    return FadeError(
        f"{key}: the bundle that this device's owner approved does not list {value!r}. "
        "Sign the code with this setting: see `fade fleet sign --help`."
    )


def _named_in(jobs: Iterable[Job]) -> Iterator[tuple[str, str]]:
    """Yield the outside code that the jobs name, since a recipe has its own copy of the names."""
    for job in jobs:
        named = {"objective": job.recipe.objective.name, "attack": job.recipe.attack.method.name}
        named["optimizer"] = job.recipe.optimiser
        yield from ((key, name) for key, name in named.items() if is_outside(name))
        yield from _named_in(job.stages)
