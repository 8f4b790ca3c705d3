"""Noticing images that decode without an error, but not to what their owner sees.

Cameras often save 10 to 14 bits in a 16-bit file. The pixels do not reveal the right scale, and
each device would guess its own, so nothing is rescaled.
"""

from collections import Counter
from pathlib import Path

from fade_flower.app.data.source import Decoded, Role
from fade_flower.errors import FadeError

# Above the brightest pixel of 12-bit and of 14-bit data that is scaled from 16 bits to 8.
NEARLY_BLACK, DARK = 16, 64
# Any collection of photographs has a few that were taken at night.
USUAL_DARK_SHARE = 0.1
SIXTEEN_BIT = "16-bit"
RESCALE = (
    "Rescale them to the whole range of their type: in a 16-bit file, multiply 10-bit data by 64, "
    "12-bit data by 16 and 14-bit data by 4"
)


class QualityCheck:
    """Judges each role apart, and the 16-bit files, so that bright images cannot hide dark ones."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._all, self._dark, self._black = Counter[str](), Counter[str](), Counter[str]()
        self._darkest: dict[str, tuple[int, str]] = {}
        self._with_frames: list[str] = []

    def add(self, image: Decoded, role: Role) -> None:
        for group in [SIXTEEN_BIT, role] if image.has_16_bits else [role]:
            self._all[group] += 1
            self._dark[group] += image.brightest < DARK
            self._black[group] += image.brightest <= NEARLY_BLACK
            this = image.brightest, image.name
            self._darkest[group] = min(self._darkest.get(group, this), this)
        if image.has_frames:
            self._with_frames.append(image.name)

    def add_ordinary(self, role: Role, count: int) -> None:
        """Add images of 8 bits and one frame that are not dark."""
        self._all[role] += count

    def notes(self) -> list[str]:
        """Return notes on the images, or raise FadeError where training would be in vain."""
        if self._black[SIXTEEN_BIT] > self._all[SIXTEEN_BIT] / 2:
            raise self._refusal(SIXTEEN_BIT)
        if self._black["train"] == self._all["train"]:
            raise self._refusal("train")
        groups = [g for g, count in self._all.items() if self._dark[g] >= USUAL_DARK_SHARE * count]
        notes = [
            f"{self._share(self._dark, group)} use under a quarter of their range of brightness, "
            f"such as {self._darkest[group][1]}. {RESCALE}"
            for group in ([SIXTEEN_BIT] if self._dark[SIXTEEN_BIT] else groups)
        ]
        if self._with_frames:
            notes.append(
                f"Only the first frame is read of {len(self._with_frames):,} files that hold "
                f"several, such as {self._with_frames[0]}"
            )
        return notes

    def _refusal(self, group: str) -> FadeError:
        return FadeError(
            f"data-dir: {self._share(self._black, group)} are nearly black, with no pixel above "
            f"{NEARLY_BLACK} of 255, such as {self._darkest[group][1]}. {RESCALE}."
        )

    def _share(self, counts: Counter[str], group: str) -> str:
        return f"{counts[group]:,} of the {self._all[group]:,} {group} images in {self._path}"
