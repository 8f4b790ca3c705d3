"""Whether a run folder still holds all that carrying it on needs. Nothing here writes."""

import json
from pathlib import Path

from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.models.architecture import SERVER_STATE
from fade_flower.core.options.topics import METHODS
from fade_flower.federation.node.client_store import ClientStore
from fade_flower.federation.personal import LAST_ROUNDS
from fade_flower.federation.settings import Settings

MOST_LISTED = 20


def check_complete(folder: RunFolder, settings: Settings) -> None:
    """Raise FadeError if the folder lacks something that a resume needs.

    The model's file may be lost: the checkpoint holds it too.
    """
    done = folder.rounds_done()
    folder.read_metrics()
    if done:
        folder.read_tensors(folder.checkpoint)  # And so its frozen weights.
    if settings.is_private and (done or folder.privacy.exists() or _has_spent(folder)):
        try:
            json.loads(folder.privacy.read_bytes())
        except (OSError, ValueError):
            raise folder.lost(folder.privacy, "the privacy spent is unknown") from None
    if done and state_is_on_devices(folder, settings) and not folder.stored_identity():
        raise folder.lost(folder.run_id, "the devices cannot find their state")
    if done:
        check_client_states(folder, settings)


def _has_spent(folder: RunFolder) -> bool:
    return folder.summary.exists() and "privacy" in folder.read_summary()


def _keeps_state(folder: RunFolder, settings: Settings) -> bool:
    """Return whether the run's clients keep state between rounds.

    Whether a user's method does so shows in the checkpoint, without importing its code.
    """
    may_be_method = ":" in settings.objective or settings.objective in METHODS
    if settings.keeps_state or not (may_be_method and folder.checkpoint.exists()):
        return settings.keeps_state
    return SERVER_STATE + LAST_ROUNDS in folder.read_tensors(folder.checkpoint)


def state_is_on_devices(folder: RunFolder, settings: Settings) -> bool:
    return _keeps_state(folder, settings) and any(
        "devices" in line for line in folder.read_metrics()
    )


def check_client_states(folder: RunFolder, settings: Settings) -> None:
    if not _keeps_state(folder, settings) or state_is_on_devices(folder, settings):
        return
    if lost := clients_without_state(folder, folder.checkpoint.parent, settings):
        listed = ", ".join(map(str, lost[:MOST_LISTED])) + ", ..." * (len(lost) > MOST_LISTED)
        raise folder.lost(folder.clients, f"these clients lack their state: {listed}")


def clients_without_state(folder: RunFolder, place: Path, settings: Settings) -> list[int]:
    """Return the clients whose state is lost, of those who had some at the checkpoint in `place`.

    That is the run folder, or one under `kept/`.
    """
    rounds = folder.read_tensors(place / folder.checkpoint.name).get(SERVER_STATE + LAST_ROUNDS)
    store, withdrawn = ClientStore(place / folder.clients.name), settings.withdrawn_clients
    return [
        client
        for client, last in enumerate([] if rounds is None else rounds.tolist())
        if last and client not in withdrawn and not store.has(client, last)
    ]
