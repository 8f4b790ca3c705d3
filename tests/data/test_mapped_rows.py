import numpy as np
import psutil

from fade_flower.core import memory
from fade_flower.core.data.images import Images


def test_a_device_reads_a_mapped_file_and_keeps_none_of_it_mapped(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(500, 8, 8, 3), dtype=np.uint8)
    np.save(file := tmp_path / "images.npy", pixels)
    images = Images.of(np.load(file, mmap_mode="r"), np.zeros(500))
    monkeypatch.setattr(memory._Allocator, "returns_memory", True)
    assert np.array_equal(images[[499, 0, 7]].pixels(), pixels[[499, 0, 7]])
    assert [each.rss for each in psutil.Process().memory_maps() if each.path == str(file)] == [0]
