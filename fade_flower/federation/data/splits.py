"""Dealing images to clients. A split gives each image its owner, so shards cannot overlap."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fade_flower.core.data.samples import Rows, grouped
from fade_flower.errors import FadeError

Labels = NDArray[np.int64]
Owners = NDArray[np.int64]

MAJOR_SHARE = 0.8
LEAST_SHARD = 2


def hold_out(labels: Labels, owners: Owners, share: float, rng: Generator) -> NDArray[np.bool_]:
    """Mark an even share of each owner's classes, but no owner's or class's last image."""
    in_order = np.lexsort((rng.random(len(labels)), labels, owners))
    count = max(1, round(share * len(labels)))
    held = np.zeros(len(labels), dtype=bool)
    held[in_order[(2 * np.arange(count) + 1) * len(labels) // (2 * count)]] = True
    return held & np.isin(owners, owners[~held]) & np.isin(labels, labels[~held])


def iid(labels: Labels, clients: int, rng: Generator) -> Owners:
    return rng.permutation(len(labels)) % clients


def skew(labels: Labels, clients: int, rng: Generator) -> Owners:
    """Deal the images so that 80% of a client's are of its two major classes.

    If there are only two classes, it has one. The shares hold when classes are equally large, and
    there are at least half as many clients as classes.
    """
    by_class = [rng.permutation(rows) for rows in grouped(labels) if len(rows)]
    per_client = 2 if len(by_class) > 2 else 1
    majors = _major_classes(len(by_class), clients, per_client, rng)
    owners = np.empty_like(labels)
    dealt = 0
    for label, rows in enumerate(by_class):
        is_major = (majors == label).any(axis=1)
        holders, others = rng.permutation(np.flatnonzero(is_major)), np.flatnonzero(~is_major)
        share = MAJOR_SHARE if len(holders) and len(others) else float(len(holders) > 0)
        major, minor = np.split(rows, [round(share * len(rows))])
        owners[major] = np.resize(holders, len(major))
        # Carry on where the last class stopped, or the first clients would get every remainder.
        owners[minor] = np.resize(np.roll(others, -dealt), len(minor))
        dealt += len(minor)
    return owners


def _major_classes(classes: int, clients: int, per_client: int, rng: Generator) -> Labels:
    """Deal from shuffled decks of the classes, so that each is a major class equally often."""
    cards: list[int] = []
    while len(cards) < clients * per_client:
        deck = rng.permutation(classes).tolist()
        cards += deck[::-1] if cards and cards[-1] == deck[0] else deck
    return np.array(cards[: clients * per_client]).reshape(clients, per_client)


def dirichlet(labels: Labels, clients: int, rng: Generator, alpha: float) -> Owners:
    """Share each class out in proportions drawn from a Dirichlet distribution."""
    owners = np.empty_like(labels)
    for rows in grouped(labels):
        owners[rows] = rng.choice(clients, len(rows), p=rng.dirichlet(np.full(clients, alpha)))
    return owners


def alike(labels: Labels, model_labels: Labels, model_owners: Owners, rng: Generator) -> Owners:
    """Deal each class in the proportions of another split. A class that it lacks goes to all."""
    owners = np.empty_like(labels)
    models = grouped(model_labels, int(labels.max(initial=0)) + 1)
    for rows, model in zip(grouped(labels), models, strict=False):
        pool = np.sort(model_owners[model] if len(model) else model_owners)
        places = (rng.permutation(len(rows)) + rng.random()) / max(1, len(rows))
        owners[rows] = pool[(places * len(pool)).astype(int)]
    return owners


def check_enough(images: int, clients: int) -> None:
    if images < LEAST_SHARD * clients:
        raise FadeError(
            f"num-clients: {images} training images cannot give {clients} clients {LEAST_SHARD} "
            f"each. Choose {images // LEAST_SHARD} or fewer, or use more images."
        )


def shards(owners: Owners, clients: int) -> list[Rows]:
    """Return each client's rows. One that drew too few takes some from the largest shards."""
    by_client = grouped(owners, clients)
    needs = np.array([max(0, LEAST_SHARD - len(rows)) for rows in by_client])
    if not needs.any():
        return by_client
    place = np.empty_like(owners)
    for rows in by_client:
        place[rows] = np.arange(len(rows))
    mended = owners.copy()
    mended[np.argsort(-place, kind="stable")[: needs.sum()]] = np.repeat(np.arange(clients), needs)
    return grouped(mended, clients)
