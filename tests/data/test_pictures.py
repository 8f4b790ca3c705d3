import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import CPU, all_in, save_image, tiny, train
from picture_files import write_grey_tiff, write_png
from PIL import Image

from fade_flower import predict
from fade_flower.app.data import pictures
from fade_flower.app.data.loading import load_data
from fade_flower.app.runs.migrations import migrated_settings

DRAWS = np.random.default_rng(0).integers(2**16, size=(4, 6, 3))


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize(
    ("bits", "channels"), [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)]
)
def test_just_the_colour_that_a_png_names_as_transparent_is_white(bits, channels, is_turned):
    values = DRAWS[..., :channels] >> (16 - bits)
    colour = values[0, 0] = values[3, 2] = values[0, 0] * (bits > 1)
    values[1, 1] = colour ^ 1  # With 16 bits, it is the same colour once scaled to 8.
    scaled = values >> 8 if bits == 16 else values * 255 // (2**bits - 1)
    expected = np.where((values == colour).all(axis=-1, keepdims=True), 255, scaled)
    stored, orientation = (np.rot90(values), 6) if is_turned else (values, None)
    write_png("a.png", stored, bits, colour, orientation)
    assert np.array_equal(pictures.decoded("a.png", (channels, 4, 6)).pixels, expected)


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize("bits", [8, 16])
def test_a_tiff_in_which_zero_is_white_is_not_read_as_its_negative(bits, is_turned, deflate):
    light = DRAWS[..., 0] >> (16 - bits)
    stored = 2**bits - 1 - (np.rot90(light) if is_turned else light)
    options = {"white_is_zero": True, "orientation": 6 if is_turned else 1, "deflate": deflate}
    write_grey_tiff("a.tif", stored, bits, **options)
    assert np.array_equal(pictures.decoded("a.tif", (1, 4, 6)).pixels[..., 0], DRAWS[..., 0] >> 8)


@pytest.mark.parametrize(
    ("stored", "decoder"),
    [
        ({"dataset": "folder", "data-dir": "scans"}, "pillow"),
        ({"dataset": "table", "data-dir": ""}, "pillow"),
        ({"dataset": "folder", "data-dir": "a.npz"}, None),
        ({"dataset": "fashion-mnist"}, None),
    ],
)
def test_only_a_stored_run_that_read_image_files_keeps_pillows_pixels(stored, decoder):
    assert migrated_settings(stored, 2).get("decoder") == decoder


def test_a_run_reads_and_predicts_by_its_own_decoder():
    for number in range(20):
        Path(folder := f"scans/{number % 2}").mkdir(parents=True, exist_ok=True)
        values = np.full((12, 12), (70 + number) * 257)
        write_grey_tiff(f"{folder}/{number}.tif", values, 16, white_is_zero=True)
    given = {"dataset": "folder", "data-dir": "scans", "budgets": "full"}
    given |= all_in(1, num_server_rounds=1, local_steps=1, epsilon=0)
    for decoder, levels in (("standard", range(166, 186)), ("pillow", range(70, 90))):
        pixels = load_data(tiny(given | {"decoder": decoder})).train.inputs(CPU)
        assert set((255 * pixels).round().flatten().tolist()) <= set(levels)

    run = train("run", given | {"decoder": "pillow"})
    save_image(np.full((12, 12), 70, np.uint8), "stored.png")
    save_image(np.full((12, 12), 185, np.uint8), "seen.png")
    scan, stored, seen = (
        each[1:] for each in predict(run, "scans/0/0.tif", "stored.png", "seen.png")
    )
    assert scan == pytest.approx(stored) != seen


def test_threads_decode_in_order_and_leave_the_warnings_filters_alone(monkeypatch):
    monkeypatch.setattr(pictures, "FILES_A_THREAD", 2)
    for shade in range(20):
        Image.new("L", (90, 70), shade).save(f"{shade}.png")
    Path("7.png").write_bytes(b"not a picture")
    files, filters = [f"{shade}.png" for shade in range(20)], list(warnings.filters)
    results = list(pictures.decoded_together(files, (1, 64, 64), pictures.STANDARD, threads=4))
    assert isinstance(results.pop(7).exception(), pictures.Unreadable)
    assert [each.result().pixels.mean() for each in results] == [*range(7), *range(8, 20)]
    assert warnings.filters == filters
