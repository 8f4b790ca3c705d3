"""A node of a user's own app, which has its model and data from that app's functions."""

import logging
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import torch
from filelock import FileLock
from flwr.app import ArrayRecord, Context, RecordDict
from torch import nn

from fade_flower.core import memory
from fade_flower.core.data.datasets import DatasetSamples
from fade_flower.core.data.samples import DataSpec, Samples
from fade_flower.core.files import cache_home, private_folder
from fade_flower.core.hardware import gpu_of, pick_device
from fade_flower.core.library.layers import twin_of
from fade_flower.core.models.architecture import Architecture, Tensors
from fade_flower.core.models.backbones import Choices
from fade_flower.core.models.skeletons import constants_of, skeleton_of
from fade_flower.core.options.budgets import parse_budget
from fade_flower.core.seeds import seeded_torch
from fade_flower.core.training.engines import has_room, quick_engine
from fade_flower.core.training.local import eager
from fade_flower.core.training.ways.way import Engine
from fade_flower.errors import FadeError
from fade_flower.federation.data.federated import FederatedData
from fade_flower.federation.node.approved import Approved
from fade_flower.federation.node.client_store import ClientStore
from fade_flower.federation.node.frozen_cache import DiskCache, Take
from fade_flower.federation.node.hosting import FLOOR, Host
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.device_disk import CACHE_SIZE, DAILY_WRITES, UNLIMITED
from fade_flower.federation.wire.arrays import decode, encode
from fade_flower.federation.wire.held_back import DAY
from fade_flower.federation.wire.messages import NodeInfo, StorePlace, TrainRequest

LABELS, KEPT = "fade-labels", "fade-kept-"
"""Our keys in the context's state."""
DAYS_OF_STATE = 30


@dataclass(frozen=True)
class OwnHost(Host):
    context: Context
    make_model: Callable[[], nn.Module]
    load_data: Callable[[Context], Any]

    @classmethod
    def serving(
        cls,
        context: Context,
        make_model: Callable[[], nn.Module],
        load_data: Callable[[Context], Any],
    ) -> Self:
        """Return the host for this node's context.

        Of the node's config, only `partition-id` and the limits on memory and disk are read.
        """
        config = context.node_config
        for key in sorted(config.keys() & {FLOOR, "approved"}):
            raise FadeError(
                f"{key}: only a device of `fade join` can keep to it, under `fade run`."
            )
        return cls(
            run_id=context.run_id,
            partition_id=_count(config, "partition-id"),
            simulated_nodes=None,  # Flower's templates give a real node the same config.
            data_dir="",
            state_dir="",
            memory_budget=str(config.get("memory-budget", config.get("memory_budget", ""))),
            cache_size=str(config.get("cache-size", CACHE_SIZE)),
            daily_writes=str(config.get("daily-writes", UNLIMITED if _in_ray() else DAILY_WRITES)),
            keeps_to_cpu=False,
            run_config={},
            least_group=0,
            credentials="",
            approved=Approved(""),
            context=context,
            make_model=make_model,
            load_data=load_data,
        )

    def node_info(self) -> NodeInfo:
        device = pick_device("auto")
        self._forget_old_runs()
        node_info = NodeInfo(
            partition_id=self.partition_id,
            simulated_nodes=_count(self.context.node_config, "num-partitions") or None,
            device=device.type,
            gpu=gpu_of(device),
            memory_budget=self.budget_bytes(device),
            holdings=None,
            fixed_bytes=0,
            least_group=0,
        )
        return self._with_disk(node_info)

    def _forget_old_runs(self) -> None:
        """Delete the state that has not been touched for `DAYS_OF_STATE` days.

        No run of an own app is resumed, and nothing tells a node that one has ended.
        """
        for folder in self._state.glob(f"{'[0-9a-f]' * 32}/*"):
            with suppress(OSError):
                if time.time() - folder.stat().st_mtime > DAYS_OF_STATE * DAY:
                    shutil.rmtree(folder)

    def data(self, settings: Settings, spec: DataSpec) -> FederatedData:
        samples = DatasetSamples.of(self.load_data(self.context), spec)
        samples = self._labelled(samples) if settings.logit_adjustment else samples
        return _OneShard(spec, samples, {}, samples[:0], samples[:0], fingerprint="")

    def _labelled(self, samples: DatasetSamples) -> DatasetSamples:
        """Read all labels in the node's first round, and again only if their number changes."""
        state = self.context.state.array_records
        if LABELS not in state or state[LABELS][LABELS].shape[0] != len(samples):
            state[LABELS] = ArrayRecord(encode({LABELS: torch.tensor(samples.labelled().labels)}))
        return replace(samples, labels=state[LABELS][LABELS].numpy())

    def architecture(self, settings: Settings, spec: DataSpec, blueprint: str) -> Architecture:
        return _architecture(self.run_id, self.make_model, spec, settings.head, blueprint)

    def tune_memory(self) -> None:
        """Do nothing, since tuning waits for the job, in `engine`."""

    def engine(self, request: TrainRequest, device: torch.device) -> Engine:
        if has_room(parse_budget(request.jobs[0].budget), request.job_bytes):
            memory.keep_freed_memory()
            return quick_engine(request.settings, device)
        memory.return_freed_memory()
        return eager

    def store(self, place: StorePlace, *, streams: bool = False) -> ClientStore:
        return super().store(place) if streams else _InContext(Path(), self.context)

    def cache(self) -> DiskCache:
        return _SharedCache(**vars(super().cache()))

    @property
    def _state(self) -> Path:
        return cache_home() / "fade-flower"

    @property
    def _name(self) -> str:
        return str(self.context.node_id)


def _in_ray() -> bool:
    """Return whether this is Flower's simulation, whose nodes take no config from the user."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _count(config: Mapping[str, object], key: str) -> int:
    """Return 0 unless the key holds a count, since an app may give it a meaning of its own."""
    return int(text) if (text := str(config.get(key))).isdecimal() else 0


@lru_cache(maxsize=1)
def _architecture(
    run_id: int, make_model: Callable[[], nn.Module], spec: DataSpec, head: str, blueprint: str
) -> Architecture:
    choices = Choices(head=head, create=lambda: twin_of(make_model()))
    return Architecture("make_model", spec, "batch", choices=choices, blueprint=blueprint)


def check_constants(make_model: Callable[[], nn.Module]) -> None:
    """Refuse a random tensor that does not travel, since each node would draw its own."""

    def made(seed: int) -> nn.Module:
        with seeded_torch(seed):
            return twin_of(make_model())

    def constants(seed: int) -> Tensors:
        model = skeleton_of(partial(made, seed))
        loose = ((f"{p}.{n}", v) for p, m in model.named_modules() for n, v in vars(m).items())
        return constants_of(model) | {n.lstrip("."): v for n, v in loose if torch.is_tensor(v)}

    first, second = constants(1), constants(2)
    for name in (name for name in first if not first[name].equal(second[name])):
        raise FadeError(f"model: {name} is random, but not in its state_dict. Use register_buffer.")


class _OneShard(FederatedData):
    def shard(self, client: int) -> Samples:
        return self.train


@dataclass(frozen=True)
class _InContext(ClientStore):
    """Keeps a client's state in its context, which Flower holds until the run ends."""

    context: Context

    def load(self, client: int, server_round: int) -> Tensors:
        records = self.context.state.array_records
        if server_round and f"{KEPT}{server_round}" not in records:
            logging.getLogger("flwr").warning(
                "Client %d has lost its state, and starts anew", client
            )
        return decode(records.get(f"{KEPT}{server_round}", {}))

    def save(self, client: int, server_round: int, tensors: Tensors, *, spare: int) -> None:
        state = self.context.state
        for old in [key for key in state if key.startswith(KEPT) and key != f"{KEPT}{spare}"]:
            del state[old]
        state[f"{KEPT}{server_round}"] = ArrayRecord(encode(tensors))


class _SharedCache(DiskCache):
    """All nodes of a machine share this cache, so that a simulation keeps a frozen weight once."""

    def _complete(self, content: RecordDict) -> tuple[set[str], Take]:
        with FileLock(private_folder(self.folder).with_suffix(".lock"), mode=0o600):
            return super()._complete(content)
