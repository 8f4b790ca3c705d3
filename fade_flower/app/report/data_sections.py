"""The sections that need a run's images: the split, and the attack seen by eye."""

import io
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from fade_flower.app.data.loading import load_data
from fade_flower.app.data.source import UNLABELLED
from fade_flower.app.report import charts
from fade_flower.app.report.page import PAIRS, Pair, Section, data_uri
from fade_flower.app.report.text_examples import edited_examples
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.result_lines import threat_text
from fade_flower.app.runs.trained import architecture_in, load_model, read_spec
from fade_flower.core.evaluation.accuracy import attack_of
from fade_flower.core.evaluation.batches import Batches, SeededAttack
from fade_flower.core.evaluation.sizing import bytes_per_image, fitting_batch, shrinking
from fade_flower.core.partition.costs import Costs
from fade_flower.errors import FadeError
from fade_flower.federation.data.federated import FederatedData
from fade_flower.federation.settings import Settings

MOST_CLIENTS, LARGEST_SIDE = 200, 256
# Up to this side, images are enlarged pixel by pixel. Beyond it they get twice the room.
SMALL_SIDE = 96


def data_sections(
    folder: RunFolder, whose: str, beside: Iterable[RunFolder] = ()
) -> tuple[list[Section], list[Section]]:
    """Return the attacked examples, and the split, on a page that also shows the runs `beside`."""
    task = (settings := folder.read_settings()).task
    if settings.data_is_on_devices:
        return [], [Section("", f"The {task.noun} stay on the devices, so none are shown.")]
    others = [run.read_settings() for run in beside]
    if settings.has_own_images and any(_protects(each, settings) for each in (settings, *others)):
        return [], [Section("", f"The clients' {task.noun} are kept private, so none are shown.")]
    try:
        data = load_data(settings, read_spec(folder))
        shown = edited_examples if settings.modality == "text" else image_examples
        examples = [shown(folder, data, whose)] if task.traits.is_classifier else []
    except FadeError as error:
        return [], [Section("", f"The split and the {task.noun} cannot be shown. {error}")]
    examples = [replace(each, is_private=settings.has_own_images) for each in examples]
    # Under differential privacy, the split would give away each client's label shares.
    return examples, [] if settings.is_private else [_split(data, whose, settings)]


def _protects(run: Settings, shown: Settings) -> bool:
    """Say whether this run hides its clients' data, or has lost a client that the shown one has."""
    return run.is_private or bool(run.hidden_by or run.withdrawn_clients - shown.withdrawn_clients)


def _split(data: FederatedData, whose: str, settings: Settings) -> Section:
    noun, gone = settings.task.noun, settings.withdrawn_clients
    classes, clients = data.spec.classes, len(data.shard_rows)
    if data.train.labels.max() == len(classes):
        classes += (UNLABELLED,)
    shown = range(min(clients, MOST_CLIENTS))
    counts = [
        np.bincount(data.shard(client).labels, minlength=len(classes)) * (client not in gone)
        for client in shown
    ]
    some = f"the first {len(shown)} of " if len(shown) < clients else ""
    return Section(
        "The data split",
        f"Training {noun} of each class, on {some}the {clients:,} clients of {whose}.",
        chart=charts.data_split(np.stack(counts, axis=1), classes, noun),
    )


def image_examples(folder: RunFolder, data: FederatedData, whose: str) -> Section:
    images, classes, settings = data.test.sample(PAIRS), data.spec.classes, folder.read_settings()
    model, attack = load_model(folder.path).requires_grad_(False), attack_of(settings)
    costs, cpu = (
        Costs(architecture_in(folder, settings), settings),
        torch.device("cpu"),
    )

    def pairs(batch: int) -> list[Pair]:
        seeded, found = SeededAttack(attack, seed=0), []
        for clean, labels in Batches(images, batch, cpu):
            attacked = seeded(model, clean, labels)
            guesses = [
                [classes[at] for at in model(each).argmax(dim=1)] for each in (clean, attacked)
            ]
            found += [
                Pair(classes[label], (_png(before), _png(after)), (first, second))
                for label, before, after, first, second in zip(
                    labels, clean, attacked, *guesses, strict=True
                )
            ]
        return found

    return Section(
        "Images beside their adversarial versions",
        f"Random test images: clean on the left, and on the right after PGD-{attack.steps} "
        f"{threat_text(attack.radius, attack.norm)}. Below each is the answer of the saved model "
        f"of {whose}.",
        pairs=shrinking(pairs, fitting_batch(bytes_per_image(costs), cpu, PAIRS)),
        large_pairs=max(data.spec.shape[1:]) > SMALL_SIDE,
    )


def _png(pixels: torch.Tensor) -> str:
    """Return the image as the address of a PNG.

    Channels that are not colours are shown as their mean.
    """
    shown = pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels.mean(dim=0)
    image = Image.fromarray(shown.mul(255).round().byte().numpy())
    image.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    image.save(png := io.BytesIO(), "png")
    return data_uri(png.getvalue(), "image/png")
