"""What clients keep between rounds, by client and round.

A job names the last round that the server accepted from its client. So a reply that came too
late, or a round that is run again after a kill, leaves no trace.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load

from fade_flower.core.files import open_private, private_folder, replacing
from fade_flower.core.models.architecture import Tensors
from fade_flower.federation.node.state_file import mapped_tensors, write_tensors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClientStore:
    folder: Path

    def _path(self, client: int, server_round: int) -> Path:
        return self.folder / str(client) / f"round-{server_round}.safetensors"

    def has(self, client: int, server_round: int) -> bool:
        try:
            with safe_open(self._path(client, server_round), "pt"):
                return True
        except (OSError, SafetensorError):
            return False

    def load(self, client: int, server_round: int) -> Tensors:
        """Return what the client kept in that round.

        Round 0 stands for a client that has not trained yet.
        """
        try:
            return load(self._path(client, server_round).read_bytes()) if server_round else {}
        except (OSError, SafetensorError) as error:
            log.warning("Client %d has lost its state, and starts anew: %s", client, error)
            return {}

    def mapped(self, client: int, server_round: int) -> Tensors:
        """Return the same, with the matrices left on the disk."""
        if self.has(client, server_round):
            return mapped_tensors(self._path(client, server_round))
        return self.load(client, server_round)

    def save(self, client: int, server_round: int, tensors: Tensors, *, spare: int) -> None:
        path = self._path(client, server_round)
        private_folder(self.folder)
        private_folder(path.parent)
        with replacing(path) as draft, open_private(draft) as file:
            write_tensors(file, tensors)
        for old in set(path.parent.glob("round-*")) - {path, self._path(client, spare)}:
            old.unlink(missing_ok=True)
