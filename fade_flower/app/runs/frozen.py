"""Writing a run's frozen weights once, so that each round saves only the rest."""

from safetensors.torch import load_file

from fade_flower.app.run_model.frozen_file import DIGEST, digest_of, find_frozen, frozen_in
from fade_flower.app.runs.folder import RunFolder, write_tensors
from fade_flower.core.models.architecture import Architecture, Tensors, is_unchanged


class FrozenFile:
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
