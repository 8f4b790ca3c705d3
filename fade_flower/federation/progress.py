"""Progress as lines of a log, which is all that Flower carries from a ServerApp to its user."""

import logging
import re
import sys
import time
from collections import deque
from collections.abc import Mapping
from statistics import fmean
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fade_flower.core.evaluation.accuracy import Score
    from fade_flower.core.evaluation.attackers import AttackChoice

TAG, ERROR = "[fade] ", "Error: "
ROUND_LINE = re.compile(r"round (?P<done>\d+)/(?P<total>\d+)  (?P<details>.*)")
TEST_LINE = re.compile(
    r"tested (?P<done>\d+)/(?P<total>\d+)  (?P<details>\S+ left)  (?P<figures>.*)"
)
VALIDATION = "validation"
SECONDS_BETWEEN_TEST_LINES = 1

logger = logging.getLogger("fade_flower")


class LineFormatter(logging.Formatter):
    def __init__(self, tag: str = "") -> None:
        super().__init__()
        self.tag = tag

    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        return "\n".join(self.tag + line for line in (level + record.getMessage()).splitlines())


def log_to_stdout() -> None:
    """Send our log to standard output, tagged to stand out among Flower's lines.

    Nothing changes if a launcher in this process listens.
    """
    if not logger.handlers:
        handler = logging.StreamHandler(sys.stdout)
        handler.setFormatter(LineFormatter(TAG))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False


def attack_title(name: str) -> str:
    return {"autoattack": "AutoAttack", "cascade": "the attack cascade"}.get(
        name, name.replace("pgd", "PGD")
    )


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
    )


def validated(line: Mapping[str, Any]) -> dict[str, float]:
    """Return the accuracies in a round's line of metrics, by their kind."""
    found = (
        (re.fullmatch(r"validation_(\w+)_accuracy", key), value) for key, value in line.items()
    )
    return {match[1]: value for match, value in found if match}


class RoundLines:
    def __init__(self, total: int) -> None:
        self.total = total
        self.recent = deque[float](maxlen=30)

    def log(self, line: Mapping[str, Any], seconds: float) -> None:
        self.recent.append(seconds)
        left = clock(fmean(self.recent) * (self.total - line["round"]))
        parts = [f"round {line['round']}/{self.total}"]
        if (spent := line.get("privacy_epsilon")) is None:
            parts += [f"loss {line['loss']:.3f}" if "loss" in line else "no update", f"{left} left"]
        else:  # The time left would give away a round's length, and so its cohort's size.
            parts.append(f"privacy's epsilon {spent:.3g}")
        if scores := [f"{kind} {value:.1%}" for kind, value in validated(line).items()]:
            parts.append(f"{VALIDATION}: {', '.join(scores)}")
        logger.info("  ".join(parts))


class ProgressLines:
    """Logs how far a test is, with its time left and its figures so far. A quick one logs none."""

    def __init__(self, attack: "AttackChoice") -> None:
        self.title = attack_title(attack.name + f"-{attack.steps}" * (attack.name == "pgd"))
        self.title += f" at radius {attack.radius:.4g}" * (attack.name != "edits")
        self.began = self.logged = time.monotonic()

    def log(self, score: "Score", total: int) -> None:
        now, done = time.monotonic(), score.samples
        is_due = now - self.logged >= SECONDS_BETWEEN_TEST_LINES
        if done and (is_due if done < total else self.logged > self.began):
            self.logged, left = now, clock((now - self.began) * max(0, total - done) / done)
            figures = f"clean {score.clean / done:.1%}, robust {score.robust / done:.1%}"
            logger.info(f"tested {done}/{total}  {left} left  {figures} under {self.title}")
