"""A round's samples through one model in large batches, by our quickest step. No federation."""

from functools import partial

import torch

from fade_flower.core import memory
from fade_flower.core.data.batches import Batch
from fade_flower.core.hardware import has_bfloat16
from fade_flower.core.models.architecture import Span
from fade_flower.core.training.fast import cuda
from fade_flower.core.training.fast.graph_engine import GraphEngine
from fade_flower.core.training.job import Job
from fade_flower.core.training.local import unbudgeted
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.recipe import recipe
from rivals.work import SETTINGS, device, end_round, new_model, shard

# Larger batches fall out of a CPU's cache.
BATCH = {"cpu": 100, "cuda": 1500}

if __name__ == "__main__":
    memory.keep_freed_memory()
    model, turns, bfloat16 = new_model(), cuda.Turns(), has_bfloat16(device())
    engine = unbudgeted(device(), bfloat16=bfloat16)
    if cuda.has_graphs(device()):
        record = partial(cuda.record_graph, turns=turns)
        engine = GraphEngine(
            record, most=1, bfloat16=bfloat16, compiler="inductor", batch_size=BATCH["cuda"]
        )
    shards = map(shard, range(SETTINGS.clients_per_round))
    pixels, labels, _offsets = (
        torch.split(torch.cat(each), BATCH[device().type]) for each in zip(*shards, strict=True)
    )
    whole = recipe(SETTINGS, 1)
    job = Job(0, 1, Span(0, len(model)), (), whole, MemoryPlan(), "full")
    with turns.taken():
        for _ in range(SETTINGS.num_server_rounds):
            engine(model, map(Batch, pixels, labels, range(len(labels))), job)
            end_round()
