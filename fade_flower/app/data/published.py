"""The published datasets: the shipped sample, and those that torchvision downloads."""

import gzip
import json
import logging
import tempfile
import zlib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from fade_flower.app.data.cache import cache_root, cached, digest, stamp
from fade_flower.core.data.images import Images
from fade_flower.core.data.samples import Dataset, DataSpec
from fade_flower.errors import FadeError

log = logging.getLogger(__name__)

SAMPLE = "fashion-mnist-sample"
FASHION = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
PARTS = ("train", "test")


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


@dataclass(frozen=True)
class Published:
    spec: DataSpec
    """It is known without the data. CIFAR's class names arrive with its files."""
    torchvision_class: str
    folder: str
    """What torchvision makes inside `data-dir`."""
    first_labels: tuple[int, ...] = ()
    """Tells apart the datasets whose files have the same names."""


CATALOGUE = {
    "fashion-mnist": Published(
        DataSpec((1, 28, 28), FASHION), "FashionMNIST", "FashionMNIST", (9, 0, 0, 3, 0, 2)
    ),
    "mnist": Published(DataSpec((1, 28, 28), numbered(10)), "MNIST", "MNIST", (5, 0, 4, 1, 9, 2)),
    "cifar10": Published(DataSpec((3, 32, 32), numbered(10)), "CIFAR10", "cifar-10-batches-py"),
    "cifar100": Published(DataSpec((3, 32, 32), numbered(100)), "CIFAR100", "cifar-100-python"),
}


def published_spec(name: str) -> DataSpec:
    return CATALOGUE["fashion-mnist" if name == SAMPLE else name].spec


def load_published(name: str, data_dir: str) -> Dataset:
    if name == SAMPLE:
        return _load_sample()
    root = Path(data_dir) if data_dir else cache_root() / "downloads"
    # Debian's dataset-fashion-mnist keeps the original archives in one flat folder.
    archives = sorted(root.glob("*-idx?-ubyte.gz")) if CATALOGUE[name].first_labels else []
    try:
        sources = archives or sorted(_downloaded(name, root).rglob("*"))
        decode = _decode_archives if archives else _decode_download
        version = digest(map(stamp, sources))
        entry = cached((name, root), version, lambda into: _save(decode(name, root), into))
    except (OSError, RuntimeError, EOFError, ValueError, zlib.error) as error:
        raise FadeError(
            f"dataset: cannot get {name} in {root}: {str(error).strip()}\n"
            "Without a network, set data-dir to a folder that holds a whole copy."
        ) from None
    train, test = (
        Images.of(np.load(entry / f"x_{part}.npy", mmap_mode="r"), np.load(entry / f"y_{part}.npy"))
        for part in PARTS
    )
    classes = tuple(json.loads((entry / "classes.json").read_bytes()))
    return Dataset(DataSpec(published_spec(name).shape, classes), train, test)


def read_idx(path: Path) -> NDArray[np.uint8]:
    """Read a gzipped array in MNIST's format: two zeros, type, rank, the sizes, the bytes."""
    raw = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(raw, ">u4", count=int.from_bytes(raw[3:4]), offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape)


@cache
def _load_sample() -> Dataset:
    """Load the shipped sample, once for a server and the nodes in its process.

    Nothing writes to a store.
    """
    with (files("fade_flower_assets") / f"{SAMPLE}.npz").open("rb") as file, np.load(file) as data:
        train, test = (Images.of(data[f"x_{part}"], data[f"y_{part}"]) for part in PARTS)
    return Dataset(published_spec(SAMPLE), train, test)


def _downloaded(name: str, root: Path) -> Path:
    """Download beside the target and rename, so that a killed download leaves no half dataset."""
    published = CATALOGUE[name]
    folder = root / published.folder
    if not folder.is_dir():
        from torchvision import datasets  # Slow to import, and needed only once.

        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{name}.lock"), tempfile.TemporaryDirectory(dir=root) as draft:
            if not folder.is_dir():
                log.info("Downloading %s to %s", name, root)
                getattr(datasets, published.torchvision_class)(draft, download=True)
                Path(draft, published.folder).rename(folder)
    return folder


def _decode_download(name: str, root: Path) -> Dataset:
    from torchvision import datasets

    published = CATALOGUE[name]
    parts = [getattr(datasets, published.torchvision_class)(root, train) for train in (True, False)]
    train, test = (Images.of(np.asarray(part.data), np.asarray(part.targets)) for part in parts)
    classes = published.spec.classes if published.first_labels else tuple(parts[0].classes)
    return Dataset(DataSpec(published.spec.shape, classes), train, test)


def _decode_archives(name: str, root: Path) -> Dataset:
    train, test = (
        Images.of(
            read_idx(root / f"{prefix}-images-idx3-ubyte.gz"),
            read_idx(root / f"{prefix}-labels-idx1-ubyte.gz"),
        )
        for prefix in ("train", "t10k")
    )
    for other, published in CATALOGUE.items():
        if other != name and published.first_labels == tuple(train.labels[:6]):
            raise FadeError(f"dataset: {root} holds {other}, not {name}.")
    return Dataset(published_spec(name), train, test)


def _save(dataset: Dataset, folder: Path) -> None:
    assert dataset.test is not None
    for part, images in zip(PARTS, (dataset.train, dataset.test), strict=True):
        np.save(folder / f"x_{part}.npy", np.ascontiguousarray(images.store))
        np.save(folder / f"y_{part}.npy", images.labels)
    (folder / "classes.json").write_text(json.dumps(dataset.spec.classes))
