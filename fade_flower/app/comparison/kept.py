"""A small file for each run of a comparison, which can stand in for the run's folder."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from fade_flower.app.comparison.record import Result
from fade_flower.app.runs.migrations import FORMAT_VERSION, UNMARKED_FORMAT, migrated_settings
from fade_flower.app.runs.provenance import Code
from fade_flower.app.runs.resuming import OF_THE_MACHINE, without_effect
from fade_flower.core.evaluation.accuracy import STEPS
from fade_flower.core.files import write_whole, writing
from fade_flower.core.options.fields import Scalar
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.schema import DEFAULTS


class Origin(BaseModel):
    """Says what a run was made from."""

    settings: dict[str, Scalar]
    data_fingerprint: str = ""
    own_code: Code = {}
    format_version: int = UNMARKED_FORMAT

    @classmethod
    def of(cls, settings: Settings, data_fingerprint: str, own_code: Code) -> Self:
        left_out = OF_THE_MACHINE | without_effect(settings)
        own = {k: value for k, value in settings.written().items() if k not in left_out}
        return cls(
            settings=own,
            data_fingerprint=data_fingerprint,
            own_code=own_code,
            format_version=FORMAT_VERSION,
        )

    def difference(self, wanted: "Origin") -> str:
        """Say how this differs from the wanted origin, or return "" if it does not.

        A setting that it lacks had its default.
        """
        then = DEFAULTS | migrated_settings(self.settings, self.format_version)
        for key, value in wanted.settings.items():
            if then[key] != value:
                return f"{key} was {then[key]!r}, not {value!r}"
        if self.data_fingerprint != wanted.data_fingerprint:
            return "it had other data"
        return "your own code was another" * (self.own_code != wanted.own_code)


class Outcome(BaseModel):
    """Holds what a run has come to."""

    origin: Origin
    validation: tuple[float, float] | None = None
    """Robust and clean accuracy in its last round, in a row that is tuned."""
    result: Result | None = None
    """A trial that was not tested in full has no result."""

    def under(self, attack: str | None) -> Self | None:
        """Return the outcome with the figures of a test under this attack, if it has them.

        None asks for a trial's.
        """
        result = self.result
        if attack is None or result is None:
            return self if attack is None and self.validation else None
        if attack == "pgd" and result.pgd_accuracy is not None:
            pgd = {"attack": f"pgd-{STEPS}", "robust_accuracy": result.pgd_accuracy}
            result = result.model_copy(update=pgd | {"pgd_accuracy": None})
        is_wanted = result.attack.startswith(attack)
        return self.model_copy(update={"result": result}) if is_wanted else None


class Kept:
    """Keeps the result files in a folder, or nothing if it has none."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def _file(self, run: Path) -> Path | None:
        """Return the file for `run`, which is `runs/...`, relative to the comparison."""
        return self.folder and self.folder / run.relative_to("runs").with_suffix(".json")

    def read(self, run: Path, wanted: Origin) -> Outcome | None:
        if not ((file := self._file(run)) and file.exists()):
            return None
        advice = "Move it away to train that run anew, or choose other --results."
        try:
            outcome = Outcome.model_validate_json(file.read_bytes())
        except ValidationError:
            raise FadeError(f"{file} is damaged, or is no run's result. {advice}") from None
        if difference := outcome.origin.difference(wanted):
            raise FadeError(f"{file} is of another run: {difference}. {advice}")
        return outcome

    def write(self, run: Path, outcome: Outcome) -> None:
        if file := self._file(run):
            with writing(file):
                file.parent.mkdir(parents=True, exist_ok=True)
            write_whole(file, outcome.model_dump_json().encode() + b"\n")
