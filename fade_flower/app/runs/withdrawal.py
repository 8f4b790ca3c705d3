"""Withdrawing clients: a new run from the last kept checkpoint that they had no part in."""

import shutil
from collections.abc import Set
from itertools import islice
from pathlib import Path

from fade_flower.app.data.bounds import HELD_OUT
from fade_flower.app.runs.completeness import clients_without_state, state_is_on_devices
from fade_flower.app.runs.data_warnings import UNCHECKED
from fade_flower.app.runs.fingerprint import SEAL
from fade_flower.app.runs.folder import RunFolder, without_heads, write_tensors
from fade_flower.app.runs.kept_rounds import CHECKPOINT, CLIENTS, kept_at, link_tree
from fade_flower.app.runs.privacy_claim import START
from fade_flower.app.runs.provenance import CODE
from fade_flower.app.runs.trained import ORIGIN
from fade_flower.core.files import NORMS, write_whole, writing
from fade_flower.core.models.architecture import released
from fade_flower.core.models.blueprint import BLUEPRINT, blueprint_in
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings


def delete_state(folder: RunFolder, clients: Set[int]) -> None:
    for store in (folder.clients, *folder.kept.glob(f"*/{CLIENTS}")):
        for place in filter(Path.exists, (store / str(client) for client in clients)):
            shutil.rmtree(place)


def first_round_of(folder: RunFolder, clients: Set[int]) -> int | None:
    """Return the first round in which one of the clients was sampled.

    A private run keeps no record, so any round may be.
    """
    if folder.read_settings().is_private:
        return 1
    lines = folder.read_metrics()
    sampled = (n["round"] for n in lines if clients & {*n["clients"], *n["failed_clients"]})
    return next(sampled, None)


def last_clean_round(folder: RunFolder, first: int | None) -> int:
    """Return the last round before `first` that was kept and is whole, or 0.

    The last round is always run again, for its BatchNorm.
    """
    settings = folder.read_settings()
    if state_is_on_devices(folder, settings):
        return 0  # A device keeps only its latest state.
    rounds = range((first or len(folder.read_metrics())) - 1, 0, -1)
    return next((n for n in rounds if _is_whole(folder, kept_at(folder, n), settings)), 0)


def _is_whole(folder: RunFolder, kept: Path, settings: Settings) -> bool:
    try:
        return kept.exists() and not clients_without_state(folder, kept, settings)
    except FadeError:
        return False


def branch(source: RunFolder, target: RunFolder, settings: Settings, server_round: int) -> None:
    """Make `target` a run of these settings that has got to this round."""
    summary = source.read_summary()
    keys: tuple[str, ...] = ("model", "images", "layers", "data_fingerprint", "fleet", ORIGIN, CODE)
    keys += HELD_OUT, SEAL, START, UNCHECKED, "device_budgets"
    target.begin(settings, {key: summary[key] for key in keys if key in summary})
    if blueprint := blueprint_in(source.path):
        write_whole(target.path / BLUEPRINT, blueprint.encode())
    if not server_round:
        return
    with writing(target.kept):
        for number in range(1, server_round + 1):
            if (kept := kept_at(source, number)).exists():
                shutil.copytree(kept, kept_at(target, number), ignore=shutil.ignore_patterns(NORMS))
        link_tree(kept_at(target, server_round) / CLIENTS, target.clients)
    with source.metrics.open("rb") as file:
        write_whole(target.metrics, b"".join(islice(file, server_round)))
    tensors = source.read_tensors(kept_at(source, server_round) / CHECKPOINT)
    target.save_model(without_heads(released(tensors)), server_round)
    write_tensors(target.checkpoint, tensors, server_round)
