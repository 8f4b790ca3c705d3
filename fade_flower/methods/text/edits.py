"""An attack that a person could type: typos, and words that are dropped or swapped.

Like DeepWordBug (Gao et al., 2018), it first finds the words that matter most, by dropping each.
Then it tries edits at one word after another, and keeps the best if that raises the loss.
"""

import math
import zlib
from collections.abc import Generator
from dataclasses import dataclass
from random import Random
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from fade_flower.core.evaluation.accuracy import margins, verdicts_of
from fade_flower.core.evaluation.batches import Batches
from fade_flower.methods.text.samples import Texts

KEYBOARD = "qwertyuiop", "asdfghjkl", "zxcvbnm"
BESIDE = {
    key: row[max(0, at - 1) : at] + row[at + 1 : at + 2]
    for row in KEYBOARD
    for at, key in enumerate(row)
}

Search = Generator[list[str], list[float], str]
"""Asks for the margins of some texts, and ends with the best that it has found."""


def typos(word: str, draws: Random) -> list[str]:
    """Return the word with each kind of typo, at one place.

    A letter is lost, doubled or swapped with the next, or its neighbour is hit.
    """
    if len(word) < 2:
        return []
    at = draws.randrange(len(word) - 1)
    before, letter, after = word[:at], word[at], word[at + 1 :]
    missed = [draws.choice(BESIDE[letter.lower()])] if letter.lower() in BESIDE else []
    changed = [
        after,
        2 * letter + after,
        after[0] + letter + after[1:],
        *(k + after for k in missed),
    ]
    return [before + each for each in changed]


def edits_at(words: list[str], at: int, draws: Random) -> list[list[str]]:
    """Return the texts that one edit at this word can give.

    A dropped word is left as an empty one, so that the others keep their places.
    """
    before, word, after = words[:at], words[at], words[at + 1 :]
    found = [[*before, other, *after] for other in ("", *typos(word, draws))]
    return found + ([[*before, after[0], word, *after[1:]]] if after and after[0] else [])


def searched(text: str, most_edits: int, queries: int) -> Search:
    """Search for edits that fool the model.

    The text itself is no query. The search ends as soon as the model is wrong.
    """
    words, draws, known = text.split(), Random(zlib.crc32(text.encode())), dict[str, float]()

    def margins_of(versions: list[list[str]]) -> Generator[list[str], list[float], list[float]]:
        texts = [" ".join(filter(None, each)) for each in versions]
        if new := list(dict.fromkeys(t for t in texts if t not in known))[
            : queries + 1 - len(known)
        ]:
            known.update(zip(new, (yield new), strict=True))
        return [known.get(each, -math.inf) for each in texts]

    [best] = yield from margins_of([words])
    places = range(min(len(words), math.ceil(queries / 2)))
    without = yield from margins_of([[*words[:at], *words[at + 1 :]] for at in places])
    for at in sorted(places, key=lambda at: -without[at]):
        if best > 0 or not most_edits:
            break
        versions = edits_at(words, at, draws)
        found = yield from margins_of(versions)
        if max(found) > best:
            best, words, most_edits = max(found), versions[found.index(max(found))], most_edits - 1
    return " ".join(filter(None, words))


@dataclass(frozen=True)
class Edits:
    most_edits: int
    queries: int

    def __call__(self, model: nn.Module, batches: Batches, seed: int) -> Tensor:
        texts = cast(Texts, batches.samples)
        found = _margins(model, batches, self.edited(model, batches), texts.labels)
        return verdicts_of(torch.tensor(found) < 0)

    def edited(self, model: nn.Module, batches: Batches) -> list[str]:
        """Return each text as its search leaves it.

        All the searches keep in step, so that their questions fill the batches.
        """
        texts, results = cast(Texts, batches.samples), {}
        searches = [searched(text, self.most_edits, self.queries) for text in texts.texts()]
        asked = dict(enumerate(map(next, searches)))
        while asked:
            owners = [at for at, own in asked.items() for _ in own]
            versions = [text for own in asked.values() for text in own]
            answers = iter(_margins(model, batches, versions, texts.labels[owners]))
            for at, own in list(asked.items()):
                try:
                    asked[at] = searches[at].send([next(answers) for _ in own])
                except StopIteration as ending:
                    results[at] = ending.value
                    del asked[at]
        return [results[at] for at in range(len(texts))]


@torch.no_grad()
def _margins(model: nn.Module, like: Batches, texts: list[str], labels: np.ndarray) -> list[float]:
    """Return each text's margin, which is above 0 where the model is wrong."""
    batches = Batches(cast(Texts, like.samples).like(texts, labels), like.size, like.device)
    return batches.map(lambda inputs, truth: margins(model(inputs), truth)).tolist()
