"""A run's model as a device gets it: a folder with only what is needed to classify."""

import json
import mmap
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import invalidate_caches
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from fade_flower.app.run_model.layout import architecture_of
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.files import write_whole
from fade_flower.core.models.architecture import Architecture, Tensors, blanks_of
from fade_flower.core.training.memory_plan import PLAIN
from fade_flower.core.training.prefix import frozen_model
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.fleet.device.models import DESCRIPTION

WEIGHTS, CODE = "weights.safetensors", "code.zip"
OF_THE_MODEL = (
    *("model", "model-options", "norm", "trainable", "lora-rank"),
    *("modality", "decoder", "text-length"),
)


class Description(BaseModel):
    settings: dict[str, Any]
    shape: tuple[int, ...]
    classes: tuple[str, ...]
    blueprint: str
    example_bytes: int
    """The memory that classifying the largest example takes, by the planner."""
    note: str = ""


def write_published(
    folder: Path, settings: Settings, architecture: Architecture, tensors: Tensors, note: str
) -> None:
    from fade_flower.core.partition.passes import Passes  # A device never plans.

    passes, written = Passes(architecture, settings, is_exact=True), settings.written()
    forward = passes.forward(range(*passes.whole), 1, PLAIN)
    description = Description(
        settings={key: written[key] for key in OF_THE_MODEL},
        shape=architecture.spec.shape,
        classes=architecture.spec.classes,
        blueprint=architecture.portable_blueprint,
        example_bytes=forward.peak + 3 * passes.bytes(0, 1),
        note=note,
    )
    write_whole(folder / DESCRIPTION, description.model_dump_json().encode())
    try:
        save_file(
            {name: tensors[name] for name in blanks_of(architecture.layers)}, folder / WEIGHTS
        )
    except SafetensorError as error:
        raise FadeError(f"Cannot write {folder / WEIGHTS}: {error}") from None
    (folder / WEIGHTS).chmod((folder / DESCRIPTION).stat().st_mode)  # It may be made private.


@dataclass(frozen=True)
class PublishedModel:
    description: Description
    settings: Settings
    architecture: Architecture
    tensors: Tensors
    """Views of `pages`, which stay whole even if the folder is then deleted."""
    pages: mmap.mmap

    @classmethod
    def read(cls, folder: Path) -> Self:
        folder = folder.resolve()  # Once, since the link may move on meanwhile.
        try:
            description = Description.model_validate_json((folder / DESCRIPTION).read_bytes())
            with (folder / WEIGHTS).open("rb") as file:
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            settings = Settings.read(description.settings | {"dataset": "table"})
            spec = DataSpec(description.shape, description.classes)
            with _importing_from(folder / CODE):
                architecture = architecture_of(settings, spec, description.blueprint)
            tensors = _views(pages, blanks_of(architecture.layers))
        except (FileNotFoundError, ValueError, LookupError, RuntimeError, zipfile.BadZipFile):
            raise FadeError(
                f"The model in {folder} is damaged. Start `fade join` again, which repairs it."
            ) from None
        return cls(description, settings, architecture, tensors, pages)

    def model(self) -> nn.Module:
        """Return the model, which holds in memory only the layer that is running."""
        cpu = torch.device("cpu")
        model = frozen_model(self.architecture.layers, self.tensors, cpu, sliced=False)
        for layer in model:
            layer.register_forward_hook(lambda *_: self.pages.madvise(mmap.MADV_DONTNEED))
        return model


@contextmanager
def _importing_from(archive: Path) -> Iterator[None]:
    """Import from the archive for the while, which hides namesakes such as an earlier model's."""
    if not archive.exists():
        yield
        return
    with zipfile.ZipFile(archive) as opened:
        names = {name.partition("/")[0].removesuffix(".py") for name in opened.namelist()}

    def taken_out() -> dict[str, Any]:
        return {n: sys.modules.pop(n) for n in [*sys.modules] if n.partition(".")[0] in names}

    hidden, path = taken_out(), [each for each in sys.path if each != str(archive)]
    sys.path[:] = [str(archive), *path]
    invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = [*path, str(archive)]  # A layer may import more when it runs.
        taken_out()
        sys.modules.update(hidden)


def _views(pages: mmap.mmap, blanks: Tensors) -> Tensors:
    """Return the tensors of a safetensors file, whose own reader cannot give pages back."""
    start = 8 + int.from_bytes(pages[:8], "little")
    header, content = json.loads(pages[8:start]), torch.frombuffer(pages, dtype=torch.uint8)[start:]
    return {
        name: content[slice(*header[name]["data_offsets"])].view(blank.dtype).view(blank.shape)
        for name, blank in blanks.items()
    }
