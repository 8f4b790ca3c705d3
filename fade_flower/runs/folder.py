"""The run folder. `docs/run-folder.md` describes the format.

The checkpoint is a round's commit: a line of metrics beyond it is dropped on resuming.
"""

import json
import os
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w
from safetensors import SafetensorError, safe_open

from fade_flower.errors import FadeError
from fade_flower.file_names import check_utf8
from fade_flower.files import DRAFT_SUFFIX, LOCK, only_writer, write_whole
from fade_flower.settings import Settings
from fade_flower.settings.sources import read_config

if TYPE_CHECKING:
    from fade_flower.models.architecture import Tensors

FORMAT_VERSION = 1
RUNS = Path("runs")
# Says where and how to run, not what: left out of config.toml, so that it can be run again.
NOT_STORED = ("output-dir", "resume")
SECONDS_FOR_LOCK = 3
_ONE_UPDATE_AT_A_TIME = threading.Lock()


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser().resolve()
        self.config = self.path / "config.toml"
        self.summary = self.path / "summary.json"
        self.metrics = self.path / "metrics.jsonl"
        self.model = self.path / "model.safetensors"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.clients = self.path / "clients"
        self.report = self.path / "report.html"
        self.kept = self.path / "kept"
        self.privacy = self.path / "privacy.json"
        self.card = self.path / "model-card.md"
        self.tensorboard = self.path / "tensorboard"
        self.lock = self.path / LOCK

    @classmethod
    def named_in(cls, settings: Settings) -> "RunFolder":
        """Or a new, empty one under `runs/`. Making it keeps it from runs that start with us."""
        if settings.output_dir:
            return cls(settings.output_dir)
        check_utf8(Path.cwd(), "output-dir: the working directory")
        stem = f"{settings.strategy}-{datetime.now():%Y%m%d-%H%M%S}"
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

    def read_summary(self) -> dict[str, Any]:
        try:
            summary: dict[str, Any] = json.loads(self.summary.read_bytes())
            is_newer = summary["format_version"] > FORMAT_VERSION
        except (OSError, ValueError, KeyError, TypeError):
            raise FadeError(
                f"{self.path} is not a run folder: it has no run's summary.json."
            ) from None
        if is_newer:
            raise FadeError(f"{self.path} was written by a later version. Upgrade fade-flower.")
        return summary

    def read_settings(self) -> Settings:
        self.read_summary()
        return Settings.read(read_config(self.config))

    def read_metrics(self) -> list[dict[str, Any]]:
        """A line for each round that the checkpoint holds."""
        if not (rounds := self.rounds_done()):
            return []
        with self.metrics.open("rb") as file:
            try:
                return [json.loads(line) for line in islice(file, rounds)]
            except ValueError as error:
                raise FadeError(f"{self.metrics} is damaged: {error}") from None

    def identity(self) -> str:
        """Tells this run's state on a device from that of any other."""
        if not (path := self.clients / "run-id").exists():
            self.clients.mkdir(exist_ok=True)
            write_whole(path, uuid.uuid4().hex.encode())
        return path.read_text().strip()

    def rounds_done(self) -> int:
        if not self.checkpoint.exists():
            return 0
        with self._tensor_file(self.checkpoint) as file:
            return int(file.metadata()["round"])

    def read_tensors(self, path: Path) -> "Tensors":
        with self._tensor_file(path) as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}

    @contextmanager
    def _tensor_file(self, path: Path) -> Iterator[Any]:
        try:
            with safe_open(path, "pt") as file:
                yield file
        except FileNotFoundError:
            raise FadeError(f"{self.path} has no {path.name}: no round has finished.") from None
        except SafetensorError as error:
            raise FadeError(f"{path} is damaged: {error}") from None

    def held(self) -> AbstractContextManager[None]:
        return only_writer(self.path, rival="run", patience=SECONDS_FOR_LOCK)

    def begin(self, settings: Settings, facts: Mapping[str, object]) -> None:
        """Mark the run as going, and go back to the last checkpoint."""
        rounds = self.rounds_done()
        # First, since it is what marks the folder as ours.
        self._write_summary(
            {"format_version": FORMAT_VERSION, "status": "running", "rounds": rounds, **facts}
        )
        self.write_settings(settings)
        with self.metrics.open("ab+") as file:
            file.seek(0)
            file.truncate(sum(map(len, islice(file, rounds))))

    def write_settings(self, settings: Settings) -> None:
        stored = {key: value for key, value in settings.written().items() if key not in NOT_STORED}
        write_whole(self.config, tomli_w.dumps(stored).encode())

    def save_round(
        self,
        line: Mapping[str, Any],
        tensors: "Tensors",
        backbone: "Tensors",
        totals: Mapping[str, object],
    ) -> None:
        with self.metrics.open("ab") as file:
            file.write(json.dumps(line).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        # The model goes first, so that it is never older than the checkpoint.
        self.save_model(backbone, line["round"])
        write_tensors(self.checkpoint, tensors, line["round"])
        self.update_summary(rounds=line["round"], **totals)

    def save_model(self, backbone: "Tensors", server_round: int) -> None:
        write_tensors(self.model, backbone, server_round)

    def update_summary(self, **changes: object) -> None:
        with _ONE_UPDATE_AT_A_TIME:
            self._write_summary(self.read_summary() | changes)

    def _write_summary(self, summary: Mapping[str, object]) -> None:
        write_whole(self.summary, json.dumps(summary, indent=2).encode() + b"\n")


def write_tensors(path: Path, tensors: "Tensors", server_round: int) -> None:
    from safetensors.torch import save  # Imports torch, which checking settings does not need.

    write_whole(path, save(tensors, {"round": str(server_round)}))
