"""Draw the class-balanced sample of Fashion-MNIST that ships with the package.

    python scripts/draw_sample.py /usr/share/datasets/fashion-mnist \\
        fade_flower_assets/fashion-mnist-sample.npz

The first argument holds the four original `.gz` files. The draw is seeded, and the archive
records each image's row in the original, so that anyone can check it.
"""

import argparse
import zipfile
from pathlib import Path

import numpy as np

from fade_flower.app.data.published import read_idx

IMAGES_PER_CLASS = {"train": 600, "test": 100}
FILE_PREFIX = {"train": "train", "test": "t10k"}


def draw(source: Path, target: Path) -> None:
    rng = np.random.default_rng(0)
    # np.savez_compressed only deflates, which leaves the sample above 3 MB.
    with zipfile.ZipFile(target, "w") as archive:
        for part, count in IMAGES_PER_CLASS.items():
            pixels = read_idx(source / f"{FILE_PREFIX[part]}-images-idx3-ubyte.gz")
            labels = read_idx(source / f"{FILE_PREFIX[part]}-labels-idx1-ubyte.gz")
            by_class = [np.flatnonzero(labels == label) for label in np.unique(labels)]
            rows = np.concatenate([np.sort(rng.choice(c, count, replace=False)) for c in by_class])
            for name, array in {"x": pixels[rows], "y": labels[rows], "rows": rows}.items():
                entry = zipfile.ZipInfo(f"{name}_{part}.npy")
                entry.compress_type = zipfile.ZIP_LZMA
                with archive.open(entry, "w") as file:
                    np.save(file, array)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    draw(**vars(parser.parse_args()))
