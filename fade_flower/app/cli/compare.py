"""`fade compare`: check every run, make those that are missing, and write the table."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from fade_flower.app.cli.compare_jobs import InTurn, Run, makers, room_for_runs, run_bytes
from fade_flower.app.comparison.design import Axis, Design, Row, with_choice
from fade_flower.app.comparison.formats import one_line, write_tables
from fade_flower.app.comparison.kept import Kept, Origin, Outcome
from fade_flower.app.comparison.record import Record, RecordLost, RowRecord, Tuning, is_comparison
from fade_flower.app.comparison.scoring import result_of, validation_of
from fade_flower.app.comparison.table import Table
from fade_flower.app.launch.checking import checked, current_code
from fade_flower.app.launch.display import displayed
from fade_flower.app.runs.completeness import check_complete
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.provenance import Code, changes, check_same_code
from fade_flower.app.runs.radius_curve import radii_of
from fade_flower.app.runs.recording import check_same_run, fingerprint_of
from fade_flower.app.runs.resuming import new_settings, settle
from fade_flower.core.evaluation.attackers import require_autoattack
from fade_flower.core.files import check_unused, only_writer
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.own_names import in_main, own_settings

MAX_REASON = 200
Choice = Mapping[str, str]


class Comparison:
    def __init__(
        self, out: Path, design: Design, runtime: str, jobs: int | None, curve: bool = False
    ) -> None:
        self.curve = curve
        self.out, self.design, self.runtime, self.jobs = out, design, runtime, jobs
        self._done = set[tuple[str, int]]()
        """The rows' seeds that need no more work."""
        self._kept, self._lock = Kept(design.results), threading.Lock()
        self._codes: dict[str, Code] = {}
        """This is each piece of own code as the comparison began, by the settings that name it."""
        self._fingerprints: dict[tuple[str, str], str] = {}
        """These are the images' fingerprints, by the row and its tuned value."""
        self._run_bytes, self._gpus, self._maker = 1, 0, InTurn()

    def run_all(self) -> Record:
        self._check()
        design = self.design
        with only_writer(self.out, rival="comparison", patience=0):
            # A row keeps its earlier figures until it has new ones, in case this is interrupted.
            earlier = {entry.name: entry for entry in self._earlier() if self._stands(entry)}
            rows = [
                earlier.get(row.name, RowRecord(name=row.name)).model_copy(
                    update={"label": row.label}
                )
                for row in design.rows
            ]
            record = Record(seeds=design.seeds, label=design.label, rows=rows)
            record.write(self.out)

            def fill(place: int) -> None:
                entry = self._filled(design.rows[place])
                with self._lock:
                    record.rows[place] = entry
                    record.write(self.out)

            try:
                with makers(self.jobs or self._usual_jobs(), self._gpus) as self._maker:
                    list(self._maker.for_rows(fill, range(len(rows))))
            finally:
                record.write(self.out)
                write_tables(Table(record), self.out)
        return record

    def _usual_jobs(self) -> int:
        """Return how many runs to make at once by default.

        Ray spreads a single run over the machine by itself.
        """
        seeds, at_once = self.design.seeds, 0
        for row in self.design.rows:
            done = sum(name == row.name for name, _ in self._done)
            at_once += seeds - done if done else max(seeds, len(_choices(row)))
        room = room_for_runs(self._run_bytes, self._gpus)
        return max(1, min(at_once, room)) if self.runtime != "ray" else 1

    def _earlier(self) -> list[RowRecord]:
        """Return the rows that the folder has on record.

        A record that is lost is made again, from the runs.
        """
        try:
            return Record.read(self.out).rows
        except RecordLost:
            return []

    def _stands(self, entry: RowRecord) -> bool:
        """Return whether a recorded row still stands, which it does not if a run was deleted."""
        folders = [RunFolder(self.out / result.folder) for result in entry.results]
        return bool(folders) and not any(folder.is_empty() for folder in folders)

    def _check(self) -> None:
        """Check every row before any trains."""
        if (
            not self._earlier()
            and not is_comparison(self.out)
            and not RunFolder(self.out).is_empty()
        ):
            check_unused(self.out)
        if self.design.attack == "autoattack":
            require_autoattack()
        for row in self.design.rows:
            try:
                for choice in _choices(row):
                    self._check_seeds(row, choice)
            except FadeError as error:
                raise FadeError(f"{row.name}: {error}") from None

    def _check_seeds(self, row: Row, choice: Choice) -> None:
        seeds, runs = [], [self._run(row, choice, place) for place in range(self.design.seeds)]
        for run in runs:
            with _advising(run.folder):
                seeds.append(settle(run.given))
        if not seeds[0].traits.is_classifier:
            raise FadeError(seeds[0].task.why_no_attack)
        seeds[0].task.check_attack(self.design.attack)
        if self.curve:
            radii_of(seeds[0], self.design.attack)
        self.jobs = 1 if in_main(seeds[0].written()) else self.jobs
        with displayed():
            experiment = checked(seeds[0].model_copy(update={"resume": False}))
        self._fingerprints[row.name, str(choice)] = fingerprint_of(experiment)
        self._run_bytes = max(self._run_bytes, run_bytes(experiment))
        self._gpus = torch.cuda.device_count() if experiment.device.type == "cuda" else self._gpus
        code = self._code(seeds[0])
        for run, settings in zip(runs, seeds, strict=True):
            kept = self._kept.read(Path(run.name), self._origin(row, choice, run))
            with _advising(folder := run.folder):
                check_complete(folder, settings)
                if folder.rounds_done():
                    check_same_run(folder, experiment, code)
            if (kept and kept.under(run.attack)) or run.is_done():
                self._done.add((row.name, settings.seed))

    def _code(self, settings: Settings) -> Code:
        with self._lock:
            now = current_code(settings)
            first = self._codes.setdefault(str(own_settings(settings.written())), now)
        for change in changes(first, now, settings):
            raise FadeError(f"{change}, since the comparison began.")
        return now

    def _run(self, row: Row, choice: Choice, place: int, *, is_trial: bool = False) -> Run:
        """Return one of a row's runs.

        Every setting is spelt out, so that a run made with any others is refused.
        """
        settings = new_settings(with_choice({"report": False, **row.given}, choice))
        folder = row.folder(choice, seed := settings.seed + place)
        given = {"seed": seed, "output-dir": str(self.out / folder), "resume": True}
        return Run(
            name=folder.as_posix(),
            given=settings.written() | given,
            attack=None if is_trial else self.design.attack,
            runtime=self.runtime,
            curve=self.curve and not is_trial,
        )

    def _origin(self, row: Row, choice: Choice, run: Run) -> Origin:
        """Return what this run is made from.

        A value that an open search adds has the images of the first that was listed.
        """
        settings, known = Settings.read(run.given), self._fingerprints
        fingerprint = known.get((row.name, str(choice)), known[row.name, str(_choices(row)[0])])
        return Origin.of(settings, fingerprint, self._code(settings))

    def _filled(self, row: Row) -> RowRecord:
        entry, choice = RowRecord(name=row.name, label=row.label), {}
        entry.budgets = str(Settings.read(row.given).budgets)
        if row.tuned:
            entry.tuning = tuning = self._tuned(row, row.tuned, entry)
            if tuning.best is None:
                return entry
            choice = {tuning.key: tuning.best}
        runs = [(choice, self._run(row, choice, place)) for place in range(self.design.seeds)]
        outcomes = self._outcomes(row, runs, entry)
        entry.results = [outcome.result for outcome in outcomes if outcome and outcome.result]
        return entry

    def _tuned(self, row: Row, axis: Axis, entry: RowRecord) -> Tuning:
        tuning, values = Tuning(key=axis.key), list(axis.values)
        while values:
            choices = [{axis.key: value} for value in values]
            runs = [(choice, self._run(row, choice, 0, is_trial=True)) for choice in choices]
            for value, outcome in zip(values, self._outcomes(row, runs, entry), strict=True):
                tuning.validation[value] = outcome.validation if outcome else None
            values = list(
                filter(None, [tuning.best and axis.beyond(tuning.best, tuning.validation)])
            )
        return tuning

    def _outcomes(
        self, row: Row, runs: Iterable[tuple[Choice, Run]], entry: RowRecord
    ) -> Iterator[Outcome | None]:
        for outcome in self._maker.for_runs(partial(self._attempt, row), runs):
            if isinstance(outcome, str):
                entry.failures.append(outcome)
                yield None
            else:
                yield outcome

    def _attempt(self, row: Row, which: tuple[Choice, Run]) -> Outcome | str:
        """Return a run's outcome, or say why it failed.

        One run that fails, for whatever reason, does not stop the others.
        """
        choice, run = which
        try:
            return self._outcome(run, self._origin(row, choice, run), is_tuned=bool(choice))
        except Exception as error:
            trial = "".join(f"The trial of {key} = {value}" for key, value in choice.items())
            what = f"Seed {run.given['seed']}" if run.attack else trial
            reason = one_line(str(error) if isinstance(error, FadeError) else repr(error))
            print(f"{row.name}: {what} failed: {reason}", flush=True)
            return f"{what} failed: {reason[:MAX_REASON]}"

    def _outcome(self, run: Run, origin: Origin, *, is_tuned: bool) -> Outcome:
        kept = self._kept.read(Path(run.name), origin)
        if outcome := kept and kept.under(run.attack):
            if run.is_trained() and run.lacks_curve():
                self._maker.make(run)
            return outcome
        if not run.is_done():
            self._maker.make(run)
        check_same_code(folder := run.folder, Settings.read(run.given), origin.own_code)
        outcome = Outcome(
            origin=origin,
            validation=validation_of(folder) if is_tuned else None,
            result=result_of(folder, self.out, run.attack) if run.attack else None,
        )
        self._kept.write(Path(run.name), outcome)
        return outcome


def _choices(row: Row) -> list[dict[str, str]]:
    return [{row.tuned.key: value} for value in row.tuned.values] if row.tuned else [{}]


@contextmanager
def _advising(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except FadeError as error:
        advice = f"\nTo train that run anew, move {folder.path} away, or choose another --out."
        raise FadeError(f"{error}{'' if folder.is_empty() else advice}") from None
