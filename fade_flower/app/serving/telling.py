"""A device tells its log, and the fleet's status, what it has found in its data."""

import hashlib
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fade_flower.app.data.findings import Findings
from fade_flower.core.file_names import legible
from fade_flower.core.files import write_whole
from fade_flower.federation.census import Census

log = logging.getLogger(__name__)

NOTHING_LEFT_OUT = "0,0"


@dataclass(frozen=True)
class Teller:
    state: Path
    client: int
    hides_updates: bool

    def on_joining(self, findings: Findings, config: Mapping[str, object]) -> None:
        """Tell what is known before the run's classes are. Nothing has checked the `config`."""
        given = (str(config.get(key, "")) for key in ("dp-epsilon", "dp-noise-multiplier"))
        is_private = any(value.strip(" 0.") for value in given)
        self._write(Census() if is_private else self._census(findings))
        self._log(findings)

    def after_job(self, findings: Findings, *, is_private: bool) -> None:
        # A device reads its data when it is sampled, so any change to the census would show that.
        if not is_private:
            self._write(self._census(findings))
        self._log(findings)

    def _census(self, findings: Findings) -> Census:
        unreadable, others = len(findings.unreadable), findings.other_classes.total()
        if self.hides_updates:  # The server chooses the classes, so it could count each of them.
            return Census(unreadable=unreadable)
        return Census(examples=findings.examples, unreadable=unreadable, other_class=others)

    def _write(self, census: Census) -> None:
        with suppress(OSError):  # A full disk is no reason not to train.
            self.state.mkdir(0o700, parents=True, exist_ok=True)
            census.write(self.state)

    def _log(self, findings: Findings) -> None:
        """Log the counts if they have changed, and any note that was not there the last time."""
        record, counts, told = self.state / f"logged-{self.client}", NOTHING_LEFT_OUT, list[str]()
        with suppress(OSError, ValueError):
            counts, *told = record.read_text().split()
        now = f"{len(findings.unreadable)},{findings.other_classes.total()}"
        notes = {_topic(note): note for note in findings.notes}
        if now != counts and now == NOTHING_LEFT_OUT:
            log.info("No file or row is left out any more")
        news = [note for topic, note in notes.items() if topic not in told]
        for sentence in (findings.left_out() if now != counts else []) + news:
            log.warning("%s", legible(sentence))
        if (now, list(notes)) != (counts, told):
            with suppress(OSError):
                self.state.mkdir(0o700, parents=True, exist_ok=True)
                write_whole(record, " ".join([now, *notes]).encode(), private=True)


def _topic(note: str) -> str:
    """Return a digest without the note's numbers and its example, which change as files arrive."""
    words = re.sub(r"[\d,]+", "", note.partition("such as")[0])
    return hashlib.sha256(ascii(words).encode()).hexdigest()[:8]
