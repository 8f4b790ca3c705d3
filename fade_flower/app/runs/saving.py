"""Saving rounds while the next ones train. Rounds that are over in a moment are saved together."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Generic, TypeVar

from safetensors.torch import load_file

from fade_flower.app.run_model.frozen_file import DIGEST, digest_of, find_frozen, frozen_in
from fade_flower.app.runs.folder import RunFolder, write_tensors
from fade_flower.core.models.architecture import Architecture, Tensors, is_unchanged

L = TypeVar("L")
C = TypeVar("C")

# The first rounds are saved one by one, so that a fault shows at once. After them, a kill loses
# only the rounds that ended within so many seconds of the last save.
FIRST_ROUNDS, SECONDS_BETWEEN_SAVES = 20, 1


class Saver(Generic[L, C]):
    def __init__(self, save: Callable[[list[L], C], None], thread: ThreadPoolExecutor) -> None:
        """Make a saver that calls `save` in `thread`.

        `save` takes the lines of the rounds since it was last called, and their last state.
        """
        self._save, self._thread = save, thread
        self._pending: Future[None] | None = None
        self._unsaved: tuple[list[L], C] | None = None
        self._rounds, self._saved = 0, time.monotonic()

    def add(self, line: L, checkpoint: C) -> None:
        self._unsaved = [*(self._unsaved[0] if self._unsaved else ()), line], checkpoint
        self._rounds += 1
        if self._rounds <= FIRST_ROUNDS or time.monotonic() - self._saved >= SECONDS_BETWEEN_SAVES:
            self.start()

    def start(self) -> None:
        """Save after the save before it, so a slow disk holds the run back and nothing piles up."""
        if self._pending:
            self._pending.result()
        if unsaved := self._unsaved:
            self._unsaved, self._saved = None, time.monotonic()
            self._pending = self._thread.submit(self._save, *unsaved)

    def wait(self) -> None:
        """Return once every round is saved. Raises what a save raised."""
        self.start()
        if self._pending:
            self._pending.result()


@contextmanager
def saving_aside(save: Callable[[list[L], C], None]) -> Iterator[Saver[L, C]]:
    """Yield a saver with a thread of its own.

    However the block ends, its finished rounds are saved, unless a save has failed.
    """
    with ThreadPoolExecutor(max_workers=1) as thread:
        saver = Saver(save, thread)
        try:
            yield saver
        finally:
            saver.wait()


class FrozenFile:
    """Writes a run's frozen weights once, so that each round saves only the rest."""

    def __init__(self, folder: RunFolder, architecture: Architecture, start: Tensors) -> None:
        """Write the file, unless it is there and unharmed.

        It stays as earlier checkpoints know it.
        """
        stored = load_file(folder.checkpoint) if folder.rounds_done() else {}
        self.tensors = find_frozen(folder.checkpoint, stored) or {
            name: start[name] for layer in architecture.layers for name in layer.frozen
        }
        self._digest = {DIGEST: digest_of(self.tensors)} if self.tensors else {}
        if self.tensors and not frozen_in(folder.frozen, self._digest):
            write_tensors(folder.frozen, self.tensors, 0)

    def left_out_of(self, checkpoint: Tensors) -> Tensors:
        """Return the checkpoint without the tensors of this file.

        A frozen tensor that a strategy has changed stays in.
        """
        same = {n: checkpoint[n] for n, t in self.tensors.items() if is_unchanged(checkpoint[n], t)}
        self.tensors |= same
        return {name: t for name, t in checkpoint.items() if name not in same} | self._digest
