"""Images to classify. They go through the readers of training, and so give the same pixels."""

import logging
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import islice
from pathlib import Path

from fade_flower.app.data import names, pictures
from fade_flower.app.data.arrays import IMAGE_WORDS, Arrays, _by_role
from fade_flower.app.data.quality import NEARLY_BLACK, RESCALE
from fade_flower.app.data.source import Decoded, Shape
from fade_flower.app.data.tree import _files, _is_image
from fade_flower.core.file_names import printable
from fade_flower.errors import FadeError
from fade_flower.federation.data.limits import MAX_IMAGES

log = logging.getLogger(__name__)


class Inputs:
    """Reads files, folders and arrays.

    Iterating reads a few images at a time, on so many `threads`, and passes over bad ones.
    """

    def __init__(
        self, given: Iterable[str], shape: Shape, decoder: str = pictures.STANDARD, threads: int = 1
    ) -> None:
        self.shape, self.decoder, self.threads = shape, decoder, threads
        self.problems: list[str] = []
        self.files = [file for each in given for file in self._listed(each)]

    def _listed(self, given: str) -> list[str]:
        try:
            return _images_in(given) if given and Path(given).is_dir() else [given]
        except (OSError, FadeError) as error:
            self.problems.append(f"{given}: {error}")
            return []

    def __iter__(self) -> Iterator[Decoded]:
        plain = [file for file in self.files if not _holds_arrays(file)]
        results = pictures.decoded_together(plain, self.shape, self.decoder, self.threads)
        for file in self.files:
            try:
                if _holds_arrays(file):
                    yield from self._arrays(file)
                else:
                    yield self._picture(file, next(results))
            except pictures.Unreadable as error:
                self.problems.append(error.problem)
            except (OSError, FadeError) as error:
                self.problems.append(f"{file}: {getattr(error, 'strerror', None) or error}")

    def _arrays(self, file: str) -> Iterator[Decoded]:
        Path(file).stat()
        for image in _Unlabelled(Path(file)).images(self.shape):
            yield image._replace(name=f"{file}:{image.name}")

    def _picture(self, file: str, result: Future[Decoded]) -> Decoded:
        Path(file).stat()
        if (channels := self.shape[0]) not in (1, 3):
            raise FadeError(f"the model takes {channels} channels, which only a .npz file can hold")
        image = result.result()
        if image.has_frames:
            log.warning("Only the first frame of %s is read", printable(file))
        if image.has_16_bits and image.brightest <= NEARLY_BLACK:
            log.warning("The pixels of %s are nearly black. %s", printable(file), RESCALE)
        return image._replace(name=file)


def _holds_arrays(file: str) -> bool:
    return file.lower().endswith(".npz")


def _images_in(folder: str) -> list[str]:
    files = list(islice(_files(Path(folder)), MAX_IMAGES + 1))
    if len(files) > MAX_IMAGES:
        raise FadeError(f"it holds over {MAX_IMAGES:,} files")
    if not (images := list(filter(_is_image, files))):
        raise FadeError("it holds no image files")
    if others := sorted(printable(file) for file in files if not _is_image(file)):
        log.warning("Skipped these files, which are not images: %s", names.listed(others))
    return sorted(images, key=lambda file: (names.natural(file), file))


class _Unlabelled(Arrays):
    """Reads the arrays of images, whichever sets they are for. A lone array may have any name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading(), zipfile.ZipFile(path) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist()]
            found = keys if len(keys) == 1 else _by_role(keys, IMAGE_WORDS).values()
        self._image_keys = [key for key in found if self._layout(key)[0]]
        if not self._image_keys:
            raise self._error("it holds no images. Save them as one array, or name the array x")

    def _error(self, reason: object) -> FadeError:
        return FadeError(str(reason))
