"""The interface through which a run reports to a dashboard."""

from collections.abc import Mapping
from pathlib import Path


class Logger:
    """Receives a run's figures, whatever its strategy. Override the methods that you need.

    An error in `start` ends the run before it trains. After any other, the run warns and goes on.
    """

    def start(self, folder: Path, settings: Mapping[str, object], rounds_done: int) -> None:
        """Receive the run folder and its settings. `rounds_done` is 0 unless the run resumes."""

    def log(self, figures: Mapping[str, float], server_round: int) -> None:
        """Receive a round's figures once it is saved, and at the end those of the test.

        They have names such as `loss`, `validation/robust_accuracy` and `test/robust_accuracy`.
        """

    def finish(self, has_succeeded: bool) -> None:
        """Close what `start` has opened. It is also called when the run fails or is stopped."""
