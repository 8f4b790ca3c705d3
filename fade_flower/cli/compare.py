"""`fade compare`: check every run, make those that are missing, and write the table."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from fade_flower import api
from fade_flower.comparison.design import Axis, Given, Row
from fade_flower.comparison.formats import one_line, write_tables
from fade_flower.comparison.record import Record, RecordLost, RowRecord, Tuning, is_comparison
from fade_flower.comparison.scoring import result_of, validation_of
from fade_flower.comparison.table import Table
from fade_flower.errors import FadeError
from fade_flower.evaluation.attackers import require_autoattack
from fade_flower.files import check_unused, only_writer
from fade_flower.launch.checking import checked, current_code
from fade_flower.launch.display import displayed
from fade_flower.own_code import own_settings
from fade_flower.runs.completeness import check_complete
from fade_flower.runs.folder import NOT_STORED, RunFolder
from fade_flower.runs.provenance import Code, changes, check_same_code, is_of_unknown_code
from fade_flower.runs.recording import check_same_run
from fade_flower.runs.resuming import new_settings, settle
from fade_flower.settings import Settings

# A trial is judged on validation data, so it skips most of its test. The winner is tested in full.
TRIAL: Given = {"test-samples": 100}
MAX_REASON = 200
UNKNOWN_CODE = "Trained before runs recorded their own code, which may have changed since."


@dataclass(frozen=True)
class Comparison:
    out: Path
    rows: list[Row]
    tuned: Axis | None
    seeds: int
    attack: str
    runtime: str
    _codes: dict[str, Code] = field(default_factory=dict, init=False)
    """As they were when the comparison began, by the settings that name them."""

    def run_all(self) -> Record:
        self._check()
        entries = [RowRecord(name=row.name) for row in self.rows]
        with only_writer(self.out, rival="comparison", patience=0):
            # A row keeps its earlier figures until it has new ones, in case this is interrupted.
            earlier = {entry.name: entry for entry in self._earlier() if self._stands(entry)}
            record = Record(seeds=self.seeds, rows=[earlier.get(e.name, e) for e in entries])
            record.write(self.out)
            try:
                for place, (row, entry) in enumerate(zip(self.rows, entries, strict=True)):
                    self._fill(row, entry)
                    record.rows[place] = entry
                    record.write(self.out)
            finally:
                record.write(self.out)
                write_tables(Table(record), self.out)
        return record

    def _earlier(self) -> list[RowRecord]:
        """A record that is lost is made again, from the runs."""
        try:
            return Record.read(self.out).rows
        except RecordLost:
            return []

    def _stands(self, entry: RowRecord) -> bool:
        """Not if a run was deleted, to be made again."""
        folders = [RunFolder(self.out / result.folder) for result in entry.results]
        return bool(folders) and not any(folder.is_empty() for folder in folders)

    def _check(self) -> None:
        """Every row, before any trains."""
        if (
            not self._earlier()
            and not is_comparison(self.out)
            and not RunFolder(self.out).is_empty()
        ):
            check_unused(self.out)
        if self.attack == "autoattack":
            require_autoattack()
        for row, choice in product(self.rows, self._choices()):
            try:
                self._check_seeds(row, choice)
            except FadeError as error:
                raise FadeError(f"{row.name}: {error}") from None

    def _check_seeds(self, row: Row, choice: Mapping[str, str]) -> None:
        seeds = []
        for given in (self._given(row, choice, place) for place in range(self.seeds)):
            with _advising(RunFolder(str(given["output-dir"]))):
                seeds.append(settle(given))
        if not seeds[0].task.is_classifier:
            raise FadeError(seeds[0].task.why_no_attack)
        with displayed():
            experiment = checked(seeds[0].model_copy(update={"resume": False}))
        code = self._code(seeds[0])
        for settings in seeds:
            with _advising(folder := RunFolder(settings.output_dir)):
                check_complete(folder, settings)
                if folder.rounds_done():
                    check_same_run(folder, experiment, code)

    def _code(self, settings: Settings) -> Code:
        now = current_code(settings)
        first = self._codes.setdefault(str(own_settings(settings.written())), now)
        for change in changes(first, now, settings):
            raise FadeError(f"{change}, since the comparison began.")
        return now

    def _choices(self) -> list[dict[str, str]]:
        return [{self.tuned.key: value} for value in self.tuned.values] if self.tuned else [{}]

    def _given(self, row: Row, choice: Mapping[str, str], place: int) -> Given:
        """Every setting is spelt out, so that a run made with any others is refused."""
        settings = new_settings({"report": False, **row.given, **choice})
        seed = settings.seed + place
        folder = self.out / row.folder(choice, seed)
        return {**settings.written(), "seed": seed, "output-dir": str(folder), "resume": True}

    def _fill(self, row: Row, entry: RowRecord) -> None:
        choice: dict[str, str] = {}
        if self.tuned:
            entry.tuning = tuning = Tuning(key=self.tuned.key)
            for value in self._trials(self.tuned, tuning):
                tuning.validation[value] = None
                with _noted_in(entry, f"The trial of {tuning.key} = {value}"):
                    trial = self._finished(self._given(row, {tuning.key: value}, 0), TRIAL, entry)
                    tuning.validation[value] = validation_of(trial)
            if tuning.best is None:
                return
            choice = {tuning.key: tuning.best}
        for place in range(self.seeds):
            given = self._given(row, choice, place)
            with _noted_in(entry, f"Seed {given['seed']}"):
                folder = self._finished(given, {}, entry)
                entry.results.append(result_of(folder, self.out, self.attack))

    def _trials(self, axis: Axis, tuning: Tuning) -> Iterator[str]:
        yield from axis.values
        while tuning.best and (value := axis.beyond(tuning.best, tuning.validation)):
            yield value

    def _finished(self, given: Given, unless_done: Given, entry: RowRecord) -> RunFolder:
        folder, settings = RunFolder(str(given["output-dir"])), Settings.read(given)
        code = self._code(settings)
        if not _is_finished(folder, given, unless_done):
            print(f"\n{folder.path.relative_to(self.out)}", flush=True)
            api.run(given, unless_done, {"resume": not folder.is_empty()}, runtime=self.runtime)
        check_same_code(folder, settings, code)
        if is_of_unknown_code(folder, code) and UNKNOWN_CODE not in entry.notes:
            entry.notes.append(UNKNOWN_CODE)
        return folder


def _is_finished(folder: RunFolder, given: Given, unless_done: Given) -> bool:
    if not folder.config.exists() or folder.read_summary()["status"] != "finished":
        return False
    stored = folder.read_settings().written()
    return all(stored[key] == given[key] for key in given.keys() - {*NOT_STORED, *unless_done})


@contextmanager
def _advising(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except FadeError as error:
        advice = f"\nTo train that run anew, move {folder.path} away, or choose another --out."
        raise FadeError(f"{error}{'' if folder.is_empty() else advice}") from None


@contextmanager
def _noted_in(entry: RowRecord, what: str) -> Iterator[None]:
    """One run that fails, for whatever reason, does not stop the others."""
    try:
        yield
    except Exception as error:
        reason = one_line(str(error) if isinstance(error, FadeError) else repr(error))
        print(f"{entry.name}: {what} failed: {reason}", flush=True)
        entry.failures.append(f"{what} failed: {reason[:MAX_REASON]}")
