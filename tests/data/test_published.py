import gzip
import hashlib
import pickle
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, random_images
from torchvision import datasets

from fade_flower import FadeError
from fade_flower.app.data.published import SAMPLE, load_published

DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def write_idx(folder, labels):
    """Four archives in MNIST's format, holding the same images for training and test."""
    folder.mkdir()
    pixels = random_images(len(labels), (28, 28))
    for prefix in ("train", "t10k"):
        for name, array in {"images-idx3": pixels, "labels-idx1": np.uint8(labels)}.items():
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(
                gzip.compress(header + array.tobytes())
            )
    return pixels


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The address at which this test's folder is served, on loopback."""
    monkeypatch.setenv("no_proxy", "*")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def mirror(tmp_path, monkeypatch, served):
    """Points torchvision's MNIST at our own files."""
    folder = tmp_path / "mirror"
    pixels = write_idx(folder, [5, 0, 4, 1, 9, 2])
    monkeypatch.setattr(datasets.MNIST, "mirrors", [f"{served}/mirror/"])
    monkeypatch.setattr(datasets.MNIST, "resources", [(p.name, md5(p)) for p in folder.iterdir()])
    return pixels


def test_the_sample_is_balanced_and_small():
    sample = load_published(SAMPLE, "")
    assert np.bincount(sample.train.labels).tolist() == [600] * 10
    assert np.bincount(sample.test.labels).tolist() == [100] * 10
    assert (ROOT / f"fade_flower_assets/{SAMPLE}.npz").stat().st_size < 3_000_000


@pytest.mark.skipif(not DEBIAN.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_sample_is_real_fashion_mnist():
    whole, sample = load_published("fashion-mnist", str(DEBIAN)), load_published(SAMPLE, "")
    assert (len(whole.train), len(whole.test)) == (60_000, 10_000)
    with np.load(ROOT / f"fade_flower_assets/{SAMPLE}.npz") as archive:
        for part in ("train", "test"):
            drawn = getattr(whole, part)[archive[f"rows_{part}"]]
            assert np.array_equal(drawn.pixels(), getattr(sample, part).pixels())
            assert np.array_equal(drawn.labels, getattr(sample, part).labels)


def test_a_flat_folder_of_archives_is_read_and_left_alone(tmp_path):
    pixels = write_idx(tmp_path / "flat", [9, 0, 0, 3, 0, 2])
    dataset = load_published("fashion-mnist", str(tmp_path / "flat"))
    assert np.array_equal(dataset.train.pixels()[..., 0], pixels)
    assert len(list((tmp_path / "flat").iterdir())) == 4
    with pytest.raises(FadeError, match="holds fashion-mnist, not mnist"):
        load_published("mnist", str(tmp_path / "flat"))


def test_nodes_that_start_together_download_once(tmp_path, monkeypatch, mirror):
    downloads, download = [], datasets.MNIST.download

    def slow_download(self):
        downloads.append(self.root)
        time.sleep(0.2)
        download(self)

    monkeypatch.setattr(datasets.MNIST, "download", slow_download)
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(load_published, ["mnist"] * 4, [str(tmp_path / "data")] * 4))
    assert len(downloads) == 1
    assert all(np.array_equal(each.test.pixels()[..., 0], mirror) for each in loaded)


def test_a_broken_download_is_explained_and_leaves_nothing(tmp_path, mirror):
    archive = tmp_path / "mirror/t10k-labels-idx1-ubyte.gz"
    archive.rename("aside")
    with pytest.raises(FadeError, match="Without a network, set data-dir"):
        load_published("mnist", str(tmp_path / "data"))
    Path("aside").rename(archive)
    assert load_published("mnist", str(tmp_path / "data")).test.labels.tolist() == [
        5,
        0,
        4,
        1,
        9,
        2,
    ]


@pytest.mark.parametrize(("name", "count"), [("cifar10", 10), ("cifar100", 100)])
def test_cifar_through_torchvision(tmp_path, monkeypatch, served, name, count):
    kind, pixels = getattr(datasets, name.upper()), random_images(count, (32, 32, 3))
    folder = tmp_path / kind.base_folder
    folder.mkdir()
    names = [f"class {number}" for number in range(count)]
    batch = {"data": pixels.transpose(0, 3, 1, 2).reshape(count, -1), "labels": range(count)}
    (folder / "batch").write_bytes(pickle.dumps(batch))
    (folder / "meta").write_bytes(pickle.dumps({"names": names}))
    with tarfile.open("cifar.tar.gz", "w:gz") as archive:
        archive.add(folder, kind.base_folder)
    for attribute, value in {
        "url": f"{served}/cifar.tar.gz",
        "tgz_md5": md5(tmp_path / "cifar.tar.gz"),
        "train_list": [["batch", md5(folder / "batch")]],
        "test_list": [["batch", md5(folder / "batch")]],
        "meta": {"filename": "meta", "key": "names", "md5": md5(folder / "meta")},
    }.items():
        monkeypatch.setattr(kind, attribute, value)

    dataset = load_published(name, str(tmp_path / "data"))
    assert dataset.spec.classes == tuple(names)
    assert np.array_equal(dataset.train.pixels(), pixels)
