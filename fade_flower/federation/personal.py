"""Testing where each client has its own BatchNorm, as under FedBN and FedRBN."""

import math
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from fade_flower.core.data.samples import Rows, Samples, grouped
from fade_flower.core.evaluation.accuracy import ModelUnderTest
from fade_flower.core.evaluation.sizing import shrinking
from fade_flower.core.models.architecture import Tensors
from fade_flower.core.training.local import Trainer
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.prefix import model_to_evaluate
from fade_flower.federation.data.federated import FederatedData
from fade_flower.federation.settings import Settings

LAST_ROUNDS = "last_rounds"
"""The server's state under this name holds each client's last accepted round."""
PER_CLIENT = "each client is tested with its own BatchNorm, on held-out images like its own"
ORACLE = ", and an oracle tells it which images are attacked"


def protocol(settings: Settings) -> dict[str, Any]:
    """Return what a summary says of whether one model was tested on the whole test set."""
    if not settings.is_personal:
        return {"comparable": True}
    return {
        "comparable": False,
        "caveat": PER_CLIENT + ORACLE * settings.sharing.has_dual_norms,
        "model_note": "The saved model has the clients' BatchNorm averaged, and was not tested.",
    }


def last_round(rounds: Tensor | None, client: int) -> int:
    """Return the last round in which the client trained, or 0.

    `rounds` is the strategy's record, which has no place yet for a device added later.
    """
    return 0 if rounds is None or client >= len(rounds) else int(rounds[client])


def own_norms(
    trainer: Trainer, client: int, shard: Samples, tensors: Tensors, memory_plan: MemoryPlan
) -> Tensors:
    """Return all of BatchNorm's tensors, as this client would use them against an attack."""
    _, attacked = trainer.test_statistics(client, shard, tensors, memory_plan)
    names = (
        name for layer in trainer.architecture.layers for name in sorted(layer.norms - layer.frozen)
    )
    return {name: attacked.get(name, tensors[name]) for name in names}


def personal_models(
    trainer: Trainer,
    data: FederatedData,
    images: Samples,
    shared: Tensors,
    *,
    kept: Callable[[int], Tensors],
    clients: Container[int],
    at_once: int,
    sliced: bool = False,
) -> Iterator[tuple[ModelUnderTest, Rows]]:
    """Yield each client's model, and the places of its images. One is built at a time."""

    def model(tensors: Tensors) -> nn.Module:
        layers = trainer.architecture.layers
        return model_to_evaluate(layers, tensors, trainer.device, sliced=sliced)

    def tested(client: int, chunk: int) -> ModelUnderTest:
        own, memory_plan = shared | kept(client), MemoryPlan(math.ceil(batch / chunk), sliced)
        clean, attacked = trainer.test_statistics(client, data.shard(client), own, memory_plan)
        return ModelUnderTest(model(own | attacked), model(own | clean) if has_oracle else None)

    batch, has_oracle = trainer.options.batch_size, trainer.options.sharing.has_dual_norms
    for client, rows in enumerate(grouped(data.owners_of(images))):
        if len(rows) and client in clients:
            yield shrinking(partial(tested, client), min(batch, at_once)), rows
