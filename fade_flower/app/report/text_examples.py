"""For the report: texts beside their edited versions."""

from typing import cast

import torch

from fade_flower.app.report.page import PAIRS, Section
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.trained import assembled, read_trained
from fade_flower.core.evaluation.batches import Batches
from fade_flower.federation.data.federated import FederatedData
from fade_flower.methods.text.edits import Edits
from fade_flower.methods.text.samples import Texts
from fade_flower.methods.text.task import edits_in_words

CPU, MOST_CHARACTERS = torch.device("cpu"), 300


@torch.no_grad()
def edited_examples(folder: RunFolder, data: FederatedData, whose: str) -> Section:
    (architecture, tensors), settings = read_trained(folder), folder.read_settings()
    model, classes = assembled(architecture, tensors), data.spec.classes
    clean = cast(Texts, data.test.sample(PAIRS).for_model(tensors))
    attack = Edits(settings.edit_count, settings.edit_queries)
    edited = clean.like(attack.edited(model, Batches(clean, PAIRS, CPU)), clean.labels)

    def cells(texts: Texts) -> list[tuple[str, str]]:
        guesses = model(texts.inputs(CPU)).argmax(dim=1).tolist()
        return [
            (
                text[:MOST_CHARACTERS],
                f"{'✓' if guess == label else '✗'}\N{NO-BREAK SPACE}{classes[guess]}",
            )
            for text, guess, label in zip(texts.texts(), guesses, texts.labels, strict=True)
        ]

    rows = [
        (*before, *(("unchanged", "") if before == after else after))
        for before, after in zip(cells(clean), cells(edited), strict=True)
    ]
    return Section(
        "Texts beside their edited versions",
        f"Random test texts, before and after {edits_in_words(settings)}. Beside each is the "
        f"answer of the saved model of {whose}.",
        table=[("text", "answer", "edited", "answer"), *rows],
        has_prose=True,
    )
