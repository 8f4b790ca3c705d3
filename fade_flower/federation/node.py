"""A node: it hosts one client on a device, or any of them in a simulation."""

from collections.abc import Callable
from functools import lru_cache, partial
from threading import Event

import torch
from flwr.app import ArrayRecord, Context, RecordDict

from fade_flower import hardware
from fade_flower.data.federated import FederatedData, load_data
from fade_flower.federation.lanes import side_by_side
from fade_flower.federation.messages import (
    ARRAYS,
    PREFIX,
    Hello,
    Order,
    Receipt,
    Report,
    decode,
    encode,
    pack,
)
from fade_flower.federation.sums import BadUpdate, Sums, add_into, check_sums
from fade_flower.models.architecture import Architecture, Tensors
from fade_flower.settings import Settings
from fade_flower.training.local import Job, Trained, Trainer

Contribute = Callable[[Trained], Sums]
"""A strategy's client half."""


@lru_cache(maxsize=1)
def _data(run_id: int, settings: Settings) -> FederatedData:
    """Kept between messages, and shared by all the nodes that one process serves."""
    return load_data(settings)


class Node:
    def __init__(self, context: Context) -> None:
        self.run_id = context.run_id
        self.client = int(context.node_config["partition-id"])
        nodes = context.node_config.get("num-partitions")
        self.simulated_nodes = None if nodes is None else int(nodes)

    def hello(self) -> RecordDict:
        device = hardware.pick_device("auto").type
        return pack(
            Hello(partition_id=self.client, simulated_nodes=self.simulated_nodes, device=device)
        )

    def train(self, order: Order, content: RecordDict, contribute: Contribute) -> RecordDict:
        """Run the jobs and add up the updates, checking each, so one NaN costs one client."""
        settings = order.settings
        architecture = Architecture(settings.model, order.spec, settings.norm)
        trainer = Trainer(settings, architecture, hardware.pick_device(settings.device))
        data = _data(self.run_id, settings)
        records = content.array_records
        tensors = decode(records.get(PREFIX, ArrayRecord())) | decode(records[ARRAYS])

        def serve(job: Job, tensors: Tensors, stop: Event) -> tuple[Report, Sums]:
            trained = trainer.train(job, data.shard(job.client), tensors, stop)
            update = contribute(trained)
            check_sums(update, trained.tensors)
            return Report(samples=trained.samples, loss=trained.loss), update

        # One thread for each simulated client is the quickest, and rounds alike on any node.
        cores = torch.get_num_threads()
        threads = 1 if self.simulated_nodes else cores
        results = side_by_side(
            [partial(serve, job, tensors) for job in order.jobs],
            lanes=1 if trainer.device.type == "cuda" else cores // threads,
            threads=threads,
            timeout=settings.client_timeout,
        )
        sums: Sums = {}
        reports, failures = {}, {}
        for job, result in zip(order.jobs, results, strict=True):
            if isinstance(result, Exception):
                failures[job.client] = _explain(result, job, architecture)
            else:
                reports[job.client], update = result
                add_into(sums, update)

        receipt = Receipt(
            server_round=order.jobs[0].server_round,
            trained=reports,
            failed=failures,
            factors={name: (part.scale, part.weight) for name, part in sums.items()},
        )
        return pack(receipt, arrays=encode({name: part.values for name, part in sums.items()}))


def _explain(error: Exception, job: Job, architecture: Architecture) -> str:
    if hardware.is_out_of_memory(error):
        return (
            f"out of memory in module {architecture.label(job.module)}, on the budget "
            f"{job.budget}. Lower batch-size, or give this client a smaller budget"
        )
    if isinstance(error, BadUpdate):
        return f"its update was dropped: {error}"
    return f"{type(error).__name__}: {error}"
