"""What an image processor of transformers does to pixels, found by giving it plain colours."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fade_flower.core.models.libraries.base import quiet

PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
TRIED_COLOURS = 4
# In levels of 255.
TOLERANCE = 0.05


class Processing(NamedTuple):
    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_bgr: bool


def processing_in(folder: Path, config: Any, size: tuple[int, int]) -> Processing:
    """Measure the processor of the model with this `config`, on images of this size.

    Raises ValueError if it does more to the values than to order, scale and shift the channels.
    """
    from transformers import AutoImageProcessor

    channels = getattr(config, "num_channels", 3)
    with quiet("transformers"):
        processor = AutoImageProcessor.from_pretrained(
            folder, config=config, trust_remote_code=False
        )
    # A model that was made grey often keeps the processor for colour.
    given = max(channels, np.size(getattr(processor, "image_mean", 0)))

    def processed(colour: NDArray[np.integer]) -> NDArray[np.float64]:
        image = np.tile(colour.astype(np.uint8), (*size, 1))
        output = processor(image, input_data_format="channels_last", return_tensors="pt")
        pixels = np.asarray(output.get("pixel_values", ()), np.float64)
        if pixels.ndim != 4 or pixels.shape[1] != given:
            raise ValueError("it turns an image into patches or tokens")
        return pixels[0, ...]

    def at_centre(colour: NDArray[np.integer]) -> NDArray[np.float64]:
        _, height, width = (pixels := processed(colour)).shape
        return pixels[:, height // 2, width // 2]  # The edges may be padding.

    black, white = at_centre(np.full(given, 0)), at_centre(np.full(given, 255))
    colours = np.random.default_rng(0).integers(256, size=(TRIED_COLOURS, given))
    with np.errstate(all="ignore"):
        std = 1 / (white - black)
        levels = 255 * std * (np.array([at_centre(each) for each in colours]) - black)
    is_rgb, is_bgr = (np.allclose(levels, c, 0, TOLERANCE) for c in (colours, colours[:, ::-1]))
    if not (is_rgb or is_bgr):
        raise ValueError("it does more than to order, scale and shift the channels")
    _, height, width = processed(colours[0]).shape
    mean, std = (-black * std)[:channels], std[:channels]
    return Processing((height, width), _rounded(mean), _rounded(std), not is_rgb)


def _rounded(values: NDArray[np.float64]) -> tuple[float, ...]:
    """Return the values without the last digits, which are float32's rounding."""
    return tuple(float(f"{value:.6g}") + 0.0 for value in values)
