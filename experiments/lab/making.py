"""Making rows: where each lies, and the `fade compare` call that fills it."""

import os
import shlex
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fade_flower.app.comparison.record import Record, RowRecord
from fade_flower.errors import FadeError
from lab.rows import HERE, Row, base_config

SEARCH = "learning-rate=0.035,0.07,..."


@dataclass(frozen=True)
class Lab:
    out: Path
    size: str
    seeds: int
    data: Mapping[str, Mapping[str, object]]
    """For each dataset, the settings that say where it lies."""
    jobs: int
    _locks: defaultdict[Row, threading.Lock] = field(
        default_factory=lambda: defaultdict(threading.Lock)
    )

    def folder(self, row: Row) -> Path:
        name = row.name.replace(" ", ",").replace("%:", "-")
        return self.out / "rows" / row.dataset / f"{Path(row.config).parent}-{name}"

    def record(self, row: Row) -> RowRecord:
        """Makes the row first, if it is missing or its settings have changed."""
        folder = self.folder(row)
        files = [HERE / f"{row.config}.toml", base_config(self.size, row.dataset)]
        flags = ["--seeds", str(self.seeds), *self._rate(row)]
        for key, value in (*self.data[row.dataset].items(), *row.changes):
            flags += ["--set", f"{key}={value}"]
        made_from = "\n".join([shlex.join(flags), *(file.read_text() for file in files)])
        with self._locks[row]:
            if not (done := folder / "done").exists() or done.read_text() != made_from:
                self.fade("compare", files[0], "--base", files[1], *flags, "--out", folder)
                done.write_text(made_from)
        return Record.read(folder).rows[0]

    def rate(self, row: Row) -> str:
        tuning = self.record(row.rate_of or row).tuning
        assert tuning
        return str(tuning.best)

    def _rate(self, row: Row) -> list[str]:
        return ["--set", f"learning-rate={self.rate(row)}"] if row.rate_of else ["--tune", SEARCH]

    def fade(self, *words: object) -> None:
        print(shlex.join(["fade", *map(str, words)]), flush=True)
        ended = subprocess.run(
            [sys.executable, "-m", "fade_flower", *map(str, words)],
            env=os.environ
            | {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // self.jobs))},
            capture_output=True,
            text=True,
        )
        if ended.returncode:
            failures = [line for line in ended.stdout.splitlines() if " failed: " in line]
            raise FadeError("\n".join([*failures, ended.stderr.strip().removeprefix("Error: ")]))
