"""A user's map-style Dataset as samples. It is read for each batch, so its transforms run anew."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fade_flower.core.data.samples import Augment, DataSpec, Samples
from fade_flower.errors import FadeError

UNREAD = -1
# Resizing and colour transforms overshoot by a rounding.
SLACK = 1e-3
TO_CUT = "Take Normalize out of the transforms, and give its mean and std to `cut`."
TO_MODEL = "Take Normalize out of the transforms. It belongs in the model."


@dataclass(frozen=True)
class Pixels(Samples):
    """Holds images that have been read. The store holds them as a model takes them."""

    def compact(self, device: torch.device) -> Tensor:
        return torch.from_numpy(self.store[self.rows]).to(device)

    def as_inputs(self, compact: Tensor) -> Tensor:
        return compact


@dataclass(frozen=True)
class DatasetSamples(Pixels):
    """Holds rows of a Dataset. The store is empty, and the labels are `UNREAD` until `labelled`."""

    dataset: Any
    spec: DataSpec

    @classmethod
    def of(cls, dataset: Any, spec: DataSpec) -> Self:
        rows = np.arange(length_of(dataset))
        return cls(np.empty((0, *spec.shape)), rows, np.full_like(rows, UNREAD), dataset, spec)

    def labelled(self) -> Self:
        """Return the samples with their labels, which takes one pass over the Dataset."""
        labels = (self._checked_label(item_of(self.dataset, row)[1], row) for row in self.rows)
        return replace(self, labels=np.fromiter(labels, np.int64))

    def read(self) -> Pixels:
        """Return these rows in memory, where they stay the same however often they are used."""
        images, labels = torch.empty(len(self), *self.spec.shape), np.empty_like(self.rows)
        for place, row in enumerate(self.rows):
            image, label = item_of(self.dataset, row)
            if image.shape != self.spec.shape:
                raise FadeError(
                    f"dataset: image {row} has the shape {tuple(image.shape)}, not "
                    f"{self.spec.shape}. Each needs its channels first, and the shape of the first "
                    "image or of the example that the model was cut with."
                )
            images[place], labels[place] = image, self._checked_label(label, row)
        return Pixels(checked_pixels(images).numpy(), np.arange(len(self)), labels)

    def compact(self, device: torch.device) -> Tensor:
        return torch.from_numpy(self.read().store).to(device)

    def pieces(
        self, count: int, device: torch.device, augment: Augment | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Read each piece when it is asked for, as a budget has no room for a batch of floats."""
        for places in np.array_split(np.arange(len(self)), count):
            read = self[places].read()
            yield torch.from_numpy(read.store).to(device), torch.from_numpy(read.labels).to(device)

    def _checked_label(self, label: Any, row: int) -> int:
        if label not in range(classes := len(self.spec.classes)):
            raise FadeError(
                f"dataset: item {row} has the label {label!r}, but the model's {classes} outputs "
                f"need a whole number from 0 to {classes - 1}."
            )
        return int(label)


def length_of(dataset: Any) -> int:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        advice = "Give the loader's .dataset." if hasattr(dataset, "dataset") else ""
        raise FadeError(
            f"dataset: a {type(dataset).__name__} is no map-style Dataset, which has a length and "
            f"gives (image, label) by index. {advice}".strip()
        )
    if not (length := len(dataset)):
        raise FadeError("dataset: it is empty.")
    return length


def item_of(dataset: Any, row: int) -> tuple[Tensor, object]:
    """Return an item's image as floats, and its label. The item may be a Hugging Face row."""
    item = dataset[int(row)]
    if isinstance(item, Mapping):
        labels = [item[key] for key in item if key in ("label", "labels")]
        others = (each for key, each in item.items() if key not in ("label", "labels"))
        images = [each for each in others if len(item) == 2 or getattr(each, "ndim", 0) > 1]
        if (len(images), len(labels)) != (1, 1):
            raise FadeError(f"dataset: of {list(item)}, one must be an image, and one `label`.")
        item = *images, *labels
    if not (isinstance(item, tuple | list) and len(item) == 2):
        raise FadeError("dataset: each item must be (image, label), or a dict of those.")
    image, label = item
    if not isinstance(image, Tensor | np.ndarray):
        raise FadeError(
            f"dataset: its images are of the class {type(image).__name__}. End its transforms "
            "with ToTensor()."
        )
    if isinstance(label, Tensor | np.ndarray) and len(label.reshape(-1)) == 1:
        label = label.item()
    elif isinstance(label, Tensor | np.ndarray):
        label = label.tolist()
    image = torch.as_tensor(image).detach()
    return (image / 255 if image.dtype == torch.uint8 else image), label


def checked_pixels(images: Tensor, if_normalised: str = TO_CUT, what: str = "dataset") -> Tensor:
    """Refuse normalised images, since the attack would clip them to [0, 1] in silence."""
    low, high = map(float, images.aminmax())
    if not -SLACK <= low <= high <= 1 + SLACK:
        remedy = "Divide them by 255." if low >= 0 and high > 10 else if_normalised
        remedy = "Clamp them after resizing." if low > -0.2 and high < 1.2 else remedy
        raise FadeError(
            f"{what}: its pixels range from {low:.3g} to {high:.3g}, but attacks need them in "
            f"[0, 1]. {remedy}"
        )
    return images.clamp_(0, 1)
