"""The rounds that a run keeps beside its last, and a view of its folder as one of them left it."""

import os
import shutil
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fade_flower.app.runs.folder import RunFolder, without_heads, write_tensors
from fade_flower.core.files import NORMS, kept_round, writing
from fade_flower.errors import FadeError

if TYPE_CHECKING:
    from fade_flower.core.models.architecture import Tensors

CHECKPOINT, CLIENTS = "checkpoint.safetensors", "clients"
BEST_ROUND = "best_round"
MOST_LISTED = 12


def kept_at(folder: RunFolder, server_round: int) -> Path:
    return folder.kept / f"round-{server_round}"


def link_tree(source: Path, target: Path, *left_out: str) -> None:
    """Copy a folder by hard links.

    Files here are replaced and never changed, so a hard link is as good as a copy.
    """
    if source.exists():
        shutil.copytree(
            source, target, ignore=shutil.ignore_patterns(*left_out), copy_function=os.link
        )


def keep_checkpoint(folder: RunFolder, tensors: "Tensors", server_round: int) -> None:
    """Keep a round's checkpoint, with the clients' state.

    BatchNorm that any client may have measured lies apart, so that a withdrawal can leave it out.
    """
    from fade_flower.core.models.architecture import KEPT, MODEL_ONLY

    shutil.rmtree(place := kept_at(folder, server_round), ignore_errors=True)
    with writing(place):
        place.mkdir(parents=True)
        link_tree(folder.clients, place / CLIENTS, folder.run_id.name)
    if norms := {name: t for name, t in tensors.items() if name.startswith(MODEL_ONLY)}:
        write_tensors(place / NORMS, norms, server_round)
        tensors = {n: t for n, t in tensors.items() if MODEL_ONLY not in n and KEPT not in n}
    write_tensors(place / CHECKPOINT, tensors, server_round)


class AtRound(RunFolder):
    """Shows a run folder with the model that a given round ended with."""

    round: int

    def __init__(self, run: RunFolder, server_round: int) -> None:
        super().__init__(run.path)
        self.round, done = server_round, run.rounds_done()
        best = run.read_summary().get(BEST_ROUND, 0)
        self._is_best = server_round == best
        found = (kept_round(file.parent) for file in run.kept.glob(f"*/{CHECKPOINT}"))
        kept = {number for number in found if 0 < number < done}
        rounds = sorted({*kept, done, best} - {0})
        if server_round not in rounds:
            raise FadeError(f"round: {run.path} has not kept round {server_round}. {_hint(rounds)}")
        if server_round in kept:
            place = kept_at(run, server_round)
            self.checkpoint, self.clients = place / CHECKPOINT, place / CLIENTS

    def read_metrics(self) -> list[dict[str, Any]]:
        return RunFolder(self.path).read_metrics()[: self.round]

    def model_round(self) -> int:
        return self.round if self.read_settings().keep == "last" else 0

    def read_model(self) -> "Tensors":
        from fade_flower.app.run_model.frozen_file import of_its_round
        from fade_flower.core.models.architecture import MODEL_ONLY, released

        if self._is_best:
            return RunFolder(self.path).read_model()
        tensors = of_its_round(self.checkpoint, self.read_tensors(self.checkpoint))
        has_norms = any(name.endswith(".running_mean") for name in tensors)
        is_measured = any(name.startswith(MODEL_ONLY) for name in tensors)
        if has_norms and not is_measured and self.read_settings().norm_sharing != "mean":
            raise FadeError(
                f"round: the clients' BatchNorm was not kept with round {self.round}, so its "
                "model cannot be used. Choose another round."
            )
        return without_heads(released(tensors))


def _hint(rounds: list[int]) -> str:
    names = list(map(str, rounds))
    names = names if len(names) <= MOST_LISTED else [*names[:3], "...", *names[-3:]]
    return f"It has {', '.join(names) or 'none'}. A run keeps more with keep-every."


def folder_at(run_dir: str | PathLike[str], server_round: int | None = None) -> RunFolder:
    """Return the run with its own model, or with a round's. Its `kept/round-N` names one too."""
    folder = RunFolder(fspath(run_dir))
    if number := kept_round(folder.path):
        if server_round not in (None, number):
            raise FadeError(f"round: {folder.path} is not round {server_round}. Name its run.")
        folder, server_round = RunFolder(folder.path.parent.parent), number
    return folder if server_round is None else AtRound(folder, server_round)
