import numpy as np
import pytest
from picture_files import write_grey_tiff, write_png

from fade_flower.data import pictures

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
