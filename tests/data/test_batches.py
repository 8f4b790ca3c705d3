from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import CPU, random_images

from fade_flower.core.data.batches import batches, crop_and_flip
from fade_flower.core.data.images import Images


def draw(count, size, steps):
    shard = Images.of(random_images(count), np.arange(count))
    return list(
        islice(batches(shard, size, np.random.default_rng(0), augment=False, device=CPU), steps)
    )


@pytest.mark.parametrize(("count", "expected"), [(1, 2), (3, 3), (8, 8), (9, 8), (17, 8)])
def test_no_batch_has_one_image(count, expected):
    assert [len(batch.labels) for batch in draw(count, 8, 5)] == [expected] * 5


def test_a_pass_shows_each_image_once_with_its_own_pixels():
    drawn = draw(12, 4, 3)
    assert sorted(label for batch in drawn for label in batch.labels.tolist()) == list(range(12))
    expected = random_images(12)[drawn[0].labels].transpose(0, 3, 1, 2) / 255
    assert np.allclose(drawn[0].inputs, expected)


def test_resident_images_give_the_same_batches():
    shard = Images.of(random_images(20), np.arange(20))
    plain, resident = (
        next(batches(images[5:], 4, np.random.default_rng(0), augment=True, device=CPU))
        for images in (shard, replace(shard.resident_on(CPU), store=None))
    )
    torch.testing.assert_close(plain, resident, rtol=0, atol=0)


def test_crops_shift_by_up_to_four_pixels_and_half_are_mirrored():
    pixels = np.zeros((2000, 32, 32, 1), np.uint8)
    pixels[:, 10, 8] = 255
    _, rows, columns, _ = (
        crop_and_flip(torch.tensor(pixels), np.random.default_rng(0)).numpy().nonzero()
    )
    assert set(rows) == set(range(6, 15))
    assert set(columns) == {*range(4, 13), *range(19, 28)}
    assert (columns > 16).mean() == pytest.approx(0.5, abs=0.04)
