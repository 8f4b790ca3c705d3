"""Sending a run's figures to its `loggers`, on a thread, so that a slow one holds no round up."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

from fade_flower.app.runs import dashboards
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.logger import Logger
from fade_flower.core.options.choices import build
from fade_flower.errors import FadeError, missing_extra
from fade_flower.federation.settings import Settings

log = logging.getLogger(__name__)

SHIPPED: dict[str, type[Logger]] = {
    "tensorboard": dashboards.TensorBoard,
    "wandb": dashboards.WeightsAndBiases,
    "mlflow": dashboards.MlFlow,
}
Send = Callable[[Mapping[str, Any]], None]


def loggers_of(settings: Settings) -> dict[str, Logger]:
    """Return the run's loggers, not yet started, or raise FadeError if one cannot be made."""
    names = [*filter(None, settings.loggers.split(", ")), *["tensorboard"] * settings.tensorboard]
    for name in (name for name in names if name in SHIPPED and find_spec(name) is None):
        raise missing_extra(f"loggers: {name}", name)
    return {name: build("loggers", name, {}, SHIPPED, Logger) for name in names}


def line_of_test(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return a finished run's accuracies in the form of a round's line."""
    strong = {f"strong_{key}": value for key, value in summary.get("strong_attack", {}).items()}
    found = ((k, v) for k, v in {**summary, **strong}.items() if k.endswith("_accuracy"))
    return {f"test_{key}": value for key, value in found} | {"round": summary["rounds"]}


@contextmanager
def logging_to(folder: RunFolder, settings: Settings) -> Iterator[Send]:
    """Yield the function that takes a round's line of metrics."""
    started, failed, has_succeeded = dict[str, Logger](), set[str](), False

    def tell(call: Callable[[Logger], None]) -> None:
        for name, logger in started.items():
            try:
                call(logger)
            except Exception as error:  # A dashboard that is down should not cost a run.
                if name not in failed:
                    log.warning("The logger %s has failed, and may lack figures: %r", name, error)
                failed.add(name)

    def send(line: Mapping[str, Any]) -> None:
        figures = {
            re.sub("^(validation|test)_", r"\1/", key): value
            for key, value in line.items()
            if key != "round" and isinstance(value, int | float)
        }
        number = line["round"]
        thread.submit(tell, lambda logger: logger.log(dict(figures), number))

    with ThreadPoolExecutor(max_workers=1) as thread:
        try:
            for name, logger in loggers_of(settings).items():
                start = partial(logger.start, folder.path, settings.written(), folder.rounds_done())
                if error := thread.submit(start).exception():
                    raise FadeError(f"loggers: {name} cannot start: {error}")
                started[name] = logger
            yield send
            has_succeeded = True
        finally:
            thread.submit(tell, lambda logger: logger.finish(has_succeeded))
