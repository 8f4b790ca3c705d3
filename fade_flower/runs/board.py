"""TensorBoard's copy of a run's metrics."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from fade_flower.core.files import writing
from fade_flower.errors import missing_extra
from fade_flower.runs.folder import RunFolder


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise missing_extra("TensorBoard", "tensorboard")


@contextmanager
def board_for(folder: RunFolder, rounds_done: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """What an earlier attempt logged beyond its last checkpoint is hidden."""
    from torch.utils.tensorboard import SummaryWriter

    @writing(folder.tensorboard)
    def log(line: Mapping[str, Any]) -> None:
        for key, value in line.items():
            if key != "round" and isinstance(value, int | float):
                writer.add_scalar(key.replace("validation_", "validation/"), value, line["round"])
        writer.flush()

    with writing(folder.tensorboard):
        writer = SummaryWriter(str(folder.tensorboard), purge_step=rounds_done + 1)
    try:
        yield log
    finally:
        with writing(folder.tensorboard):
            writer.close()
