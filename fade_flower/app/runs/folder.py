"""The run folder. `docs/run-folder.md` describes the format.

The checkpoint is a round's commit: a line of metrics beyond it is dropped on resuming.

A save appends the metrics, and then replaces the model, the checkpoint and the summary, each by a
flushed hidden file that is renamed. No generator's state is saved, since randomness follows from
the seed, the round and the client.
"""

import json
import os
import re
import threading
import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w
from safetensors import SafetensorError, safe_open

from fade_flower.app.runs.migrations import FORMAT_VERSION, migrated_settings, migrated_summary
from fade_flower.core.file_names import check_utf8
from fade_flower.core.files import DRAFT_SUFFIX, LOCK, only_writer, write_whole, writing
from fade_flower.core.options.sources import read_config
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings

if TYPE_CHECKING:
    from fade_flower.core.models.architecture import Tensors

RUNS = Path("runs")
# Says where and how to run, not what: left out of config.toml, so that it can be run again.
NOT_STORED = ("output-dir", "resume")
# Every version writes this setting last. Without it, config.toml has been cut short.
LAST_STORED = "tensorboard"
SECONDS_FOR_LOCK = 3
_ONE_UPDATE_AT_A_TIME = threading.Lock()


class RunFolder:
    round: int | None = None
    """The round whose model it gives, if that was asked for in place of the run's own."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser().resolve()
        check_utf8(self.path, "The folder")
        self.config = self.path / "config.toml"
        self.summary = self.path / "summary.json"
        self.metrics = self.path / "metrics.jsonl"
        self.model = self.path / "model.safetensors"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.frozen = self.path / "frozen.safetensors"
        self.clients = self.path / "clients"
        self.run_id = self.clients / "run-id"
        self.report = self.path / "report.html"
        self.kept = self.path / "kept"
        self.privacy = self.path / "privacy.json"
        self.opened = self.path / "opened-sums.json"
        self.card = self.path / "model-card.md"
        self.lock = self.path / LOCK

    @classmethod
    def named_in(cls, settings: Settings) -> "RunFolder":
        """Return the folder that the settings name, or a new and empty one under `runs/`.

        Making it keeps it from runs that start with us.
        """
        if settings.output_dir:
            return cls(settings.output_dir)
        stem = f"{settings.strategy.replace(':', '-')}-{datetime.now():%Y%m%d-%H%M%S}"
        for number in count(1):
            path = RUNS / (stem if number == 1 else f"{stem}-{number}")
            with suppress(FileExistsError):
                path.mkdir(parents=True)
                break
        return cls(path)

    def is_empty(self) -> bool:
        if not self.path.is_dir():
            return not self.path.exists()
        return all(p == self.lock or p.suffix == DRAFT_SUFFIX for p in self.path.iterdir())

    def lost(self, path: Path, consequence: str) -> FadeError:
        """Return the error for a lost file that cannot be rebuilt."""
        has_weights = path != self.frozen and any(map(_round_in, (self.checkpoint, self.model)))
        return FadeError(
            f"{path} is lost or damaged, so {consequence}. Restore it from a copy, or begin a new "
            f"run in another folder{', with this one as its start-weights' * has_weights}."
        )

    def read_summary(self) -> dict[str, Any]:
        try:
            summary: dict[str, Any] = json.loads(self.summary.read_bytes())
            is_newer = summary["format_version"] > FORMAT_VERSION
        except (OSError, ValueError, KeyError, TypeError):
            if self.checkpoint.exists() or (self.config.exists() and self.metrics.exists()):
                raise self.lost(self.summary, "the run's classes and state are unknown") from None
            raise FadeError(
                f"{self.path} is not a run folder: it has no run's summary.json."
            ) from None
        if is_newer:
            raise FadeError(f"{self.path} was written by a later version. Upgrade fade-flower.")
        return migrated_summary(summary)

    def read_settings(self) -> Settings:
        self.read_summary()
        try:
            stored = read_config(self.config)
        except FadeError as error:
            lost = self.lost(self.config, "the run's settings are unknown")
            raise FadeError(f"{error}\n{lost}" if self.config.exists() else str(lost)) from None
        if LAST_STORED not in stored:
            raise self.lost(self.config, "some of the run's settings are unknown")
        return Settings.read(self.migrated(stored))

    def migrated(self, config: Mapping[str, object]) -> dict[str, object]:
        """Return the contents of this folder's config.toml as today's format would have them."""
        summary = self.read_summary()
        return migrated_settings(config, summary["format_version"], summary.get("partitions"))

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return a line for each round that was done."""
        rounds, lines = max(self._rounds_in_summary(), _round_in(self.checkpoint)), []
        with suppress(FileNotFoundError, ValueError), self.metrics.open("rb") as file:
            for line in islice(file, rounds):
                lines.append(json.loads(line))
        if len(lines) < rounds:
            raise self.lost(self.metrics, f"only {len(lines)} of {rounds} rounds are on record")
        return lines

    def stored_identity(self) -> str | None:
        stored = self.run_id.read_bytes().strip() if self.run_id.exists() else b""
        return stored.decode() if re.fullmatch(rb"[0-9a-f]{32}", stored) else None

    def identity(self) -> str:
        """Return the name that tells this run's state on a device from that of any other."""
        if not (identity := self.stored_identity()):
            self.clients.mkdir(exist_ok=True)
            write_whole(self.run_id, (identity := uuid.uuid4().hex).encode())
        return identity

    def rounds_done(self) -> int:
        """Return how many rounds were done, by the checkpoint.

        The summary is written after it, so no kill leaves that ahead.
        """
        claimed, done = self._rounds_in_summary(), _round_in(self.checkpoint)
        if not done and (claimed or self.checkpoint.exists()):
            raise self.lost(self.checkpoint, "the run cannot go on from where it was")
        if done < claimed:
            raise FadeError(
                f"{self.checkpoint} is of round {done}, but {claimed} were done. Restore the "
                f'latest. Or, to give up the later rounds, set "rounds" to {done} in summary.json.'
            )
        return done

    def _rounds_in_summary(self) -> int:
        return int(self.read_summary()["rounds"]) if self.summary.exists() else 0

    def model_round(self) -> int:
        """Return the round of what `read_model` gives, or 0 if the model's file is damaged."""
        return _round_in(self.model if self.model.exists() else self.checkpoint)

    def read_model(self) -> "Tensors":
        """Return the model's tensors.

        A file that is missing is rebuilt from the checkpoint, unless its run will write it.
        """
        with suppress(FadeError):
            return self.read_tensors(self.model)
        if not (done := _round_in(self.checkpoint)):
            if self.model.exists() or self._rounds_in_summary():
                raise self.lost(self.model, "the weights are gone: the checkpoint is lost as well")
            raise FadeError(f"{self.path} has no {self.model.name}: no round has finished.")
        if self.model.exists():
            raise FadeError(
                f"{self.model} is damaged. Delete it, and it is rebuilt from the checkpoint."
            )
        backbone = self._model_in_checkpoint()
        if not (self.frozen.exists() and self.read_summary()["status"] == "running"):
            self.save_model(backbone, done)
        return backbone

    def _model_in_checkpoint(self) -> "Tensors":
        from fade_flower.core.models.architecture import released

        return without_heads(released(self.read_tensors(self.checkpoint)))

    def read_tensors(self, path: Path) -> "Tensors":
        """Read a file of tensors. A checkpoint comes with the frozen weights that it leaves out."""
        from fade_flower.app.run_model.frozen_file import with_frozen

        try:
            with safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        except (FileNotFoundError, SafetensorError):
            raise self.lost(path, "its tensors cannot be read") from None
        try:
            return with_frozen(path, tensors)
        except FileNotFoundError:
            raise self.lost(self.frozen, "the weights that do not train are gone") from None

    def held(self) -> AbstractContextManager[None]:
        return only_writer(self.path, rival="run", patience=SECONDS_FOR_LOCK)

    def begin(self, settings: Settings, facts: Mapping[str, object]) -> None:
        """Mark the run as going, and go back to the last checkpoint."""
        rounds = self.rounds_done()
        # The earlier summary, which is about to go, tells what the earlier settings meant.
        if self.config.exists() and self.read_summary()["format_version"] < FORMAT_VERSION:
            self.write_settings(self.read_settings())
        # Before the other files, since it is what marks the folder as ours.
        self._write_summary(
            {"format_version": FORMAT_VERSION, "status": "running", "rounds": rounds, **facts}
        )
        self.write_settings(settings)
        with writing(self.metrics), self.metrics.open("ab+") as file:
            file.seek(0)
            kept = list(islice(file, rounds))
            file.truncate(sum(map(len, kept)))
            if kept and not kept[-1].endswith(b"\n"):
                file.write(b"\n")

    def write_settings(self, settings: Settings) -> None:
        """Store the settings in today's format, which the summary names only afterwards."""
        stored = {key: value for key, value in settings.written().items() if key not in NOT_STORED}
        stored[LAST_STORED] = stored.pop(LAST_STORED)
        write_whole(self.config, tomli_w.dumps(stored).encode())
        if self.read_summary()["format_version"] < FORMAT_VERSION:
            self.update_summary(format_version=FORMAT_VERSION)

    def add_lines(self, lines: Sequence[Mapping[str, Any]]) -> None:
        """Append lines to the metrics.

        They count once a checkpoint of their round, or of a later one, is saved.
        """
        if lines:
            with writing(self.metrics), self.metrics.open("ab") as file:
                file.write(b"".join(json.dumps(line).encode() + b"\n" for line in lines))
                file.flush()
                os.fsync(file.fileno())

    def save_round(
        self,
        line: Mapping[str, Any],
        tensors: "Tensors",
        backbone: "Tensors | None",
        totals: Mapping[str, object],
    ) -> None:
        """Save a round's line, model, checkpoint and totals, in that order.

        A run that writes its model only when it ends gives no `backbone`.
        """
        self.add_lines([line])
        if backbone:  # It goes first, so that it is never older than the checkpoint.
            self.save_model(backbone, line["round"])
        write_tensors(self.checkpoint, tensors, line["round"])
        self.update_summary(rounds=line["round"], **totals)

    def save_model(self, backbone: "Tensors", server_round: int) -> None:
        write_tensors(self.model, backbone, server_round)

    def note_ending(self, **ending: object) -> None:
        """Note in the summary how a run has stopped early.

        On a full disk, the model is left to its first reader.
        """
        if not self.model.exists() and (done := _round_in(self.checkpoint)):
            with suppress(FadeError):
                self.save_model(self._model_in_checkpoint(), done)
        self.update_summary(**ending)

    def update_summary(self, **changes: object) -> None:
        with _ONE_UPDATE_AT_A_TIME:
            self._write_summary(self.read_summary() | changes)

    def _write_summary(self, summary: Mapping[str, object]) -> None:
        write_whole(self.summary, json.dumps(summary, indent=2).encode() + b"\n")


def _round_in(path: Path) -> int:
    """Return the round of a file of tensors, or 0 if it is missing, empty or cut short."""
    try:
        with safe_open(path, "np") as file:
            return int((file.metadata() or {}).get("round", 0))
    except (FileNotFoundError, SafetensorError):
        return 0


def without_heads(checkpoint: "Tensors") -> "Tensors":
    """Return the backbone's tensors.

    The names of heads and of the server's state begin `head@` and `server@`.
    """
    return {n: t for n, t in checkpoint.items() if not n.startswith(("head@", "server@"))}


def write_tensors(path: Path, tensors: "Tensors", server_round: int) -> None:
    from safetensors.torch import save  # Imports torch, which checking settings does not need.

    write_whole(path, save(tensors, {"round": str(server_round)}))
