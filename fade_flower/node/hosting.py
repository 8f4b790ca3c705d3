"""What a node knows of itself: whom it hosts, on which images, and in how much memory."""

import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import torch
from flwr.app import Context

from fade_flower.core import memory
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.files import make_private, state_home
from fade_flower.core.hardware import gpu_of, has_gpu_files, pick_device
from fade_flower.core.models.architecture import Architecture
from fade_flower.core.options import values
from fade_flower.core.options.budgets import parse_size
from fade_flower.core.training.local import Engine, eager
from fade_flower.data.cache import forget_images
from fade_flower.data.federated import FederatedData, load_data, load_device_data
from fade_flower.errors import FadeError, did_you_mean
from fade_flower.node.approved import Approved
from fade_flower.node.frozen_cache import Cache, DiskCache, memory_cache
from fade_flower.node.imports import without_extras
from fade_flower.run_model.layout import architecture_of
from fade_flower.runs.client_store import ClientStore
from fade_flower.settings import Settings
from fade_flower.settings.cache_size import CACHE_SIZE, cache_bytes
from fade_flower.settings.tasks import task_in
from fade_flower.wire.messages import Holdings, NodeInfo, StorePlace, TrainRequest

FLOOR = "least-group"
NODE_KEYS = (
    "partition-id",
    "num-partitions",
    "data-dir",
    "state-dir",
    "memory-budget",
    "cache-size",
    FLOOR,
    "credentials",
    "approved",
)


@dataclass(frozen=True)
class Host:
    run_id: int
    partition_id: int
    simulated_nodes: int | None
    data_dir: str
    state_dir: str
    memory_budget: str
    cache_size: str
    keeps_to_cpu: bool
    run_config: Mapping[str, object]
    least_group: int
    credentials: str
    """The file of the key with which it proves that it is of the fleet."""
    approved: Approved

    @classmethod
    def of(cls, context: Context) -> Self:
        config = context.node_config
        for key in config.keys() - NODE_KEYS:
            raise FadeError(f"--node-config has no {key!r}.{did_you_mean(key, NODE_KEYS)}")
        if "partition-id" not in config:
            raise FadeError("--node-config needs partition-id, this device's number as a client.")
        # Flower's simulation gives its nodes these two keys and no others.
        is_simulated = config.keys() == {"partition-id", "num-partitions"}
        return cls(
            run_id=context.run_id,
            partition_id=values.whole_number(config["partition-id"]),
            simulated_nodes=int(config["num-partitions"]) if is_simulated else None,
            data_dir=values.path(config.get("data-dir", "")),
            state_dir=values.path(config.get("state-dir", "")),
            memory_budget=str(config.get("memory-budget", "")),
            cache_size=str(config.get("cache-size", CACHE_SIZE)),
            keeps_to_cpu=values.plain_name(context.run_config.get("device")) == "cpu",
            run_config=context.run_config,
            least_group=values.whole_number(config.get(FLOOR, 0)),
            credentials=values.path(config.get("credentials", "")),
            approved=Approved(str(config.get("approved", ""))),
        )

    def node_info(self) -> NodeInfo:
        device, fixed_bytes = pick_device("cpu" if self.keeps_to_cpu else "auto"), 0
        if not self.simulated_nodes:  # First, so that `auto` counts none of it as free.
            self._protect_state()
            self.tune_memory()
            fixed_bytes = memory.measure_fixed_cost(device)
        return NodeInfo(
            partition_id=self.partition_id,
            simulated_nodes=self.simulated_nodes,
            device=device.type,
            gpu=gpu_of(device),
            fixed_bytes=fixed_bytes,
            memory_budget=self._budget_bytes(device),
            holdings=self._holdings() if self.data_dir else None,
            cached=frozenset(self.cache().names()),
            cache_bytes=self.cache().room(),
            has_idle_gpu=device.type == "cpu" and has_gpu_files(),
            least_group=self.least_group,
        )

    def refuse_plain_updates(self) -> None:
        if self.least_group:
            raise FadeError(f"{FLOOR}: this device sends only masked or encrypted updates.")

    def data(self, settings: Settings, spec: DataSpec) -> FederatedData:
        data_dir, client = self.data_dir, self.partition_id
        return _data(self.run_id, settings, spec, (data_dir, client) if data_dir else None)

    def architecture(self, settings: Settings, spec: DataSpec, blueprint: str) -> Architecture:
        with nullcontext() if self.simulated_nodes else without_extras(settings.model):
            return _architecture(self.run_id, settings, spec, blueprint)

    def tune_memory(self) -> None:
        (memory.keep_freed_memory if self.simulated_nodes else memory.return_freed_memory)()

    def engine(self, request: TrainRequest, device: torch.device) -> Engine:
        """Return the engine of a device, whose budget allows for none of a simulation's."""
        return eager

    def store(self, place: StorePlace) -> ClientStore:
        if self.simulated_nodes:
            return ClientStore(Path(place.folder))
        return ClientStore(self._state / place.run)

    def cache(self) -> Cache:
        if self.simulated_nodes:
            return memory_cache(self.run_id)
        try:
            return DiskCache(self._state / "frozen", cache_bytes(self.cache_size))
        except ValueError as error:
            raise FadeError(f"cache-size: {error}.") from None

    @property
    def _state(self) -> Path:
        return Path(self.state_dir or state_home() / "fade-flower")

    def _protect_state(self) -> None:
        """Also close what earlier runs have left. Other things in a `state-dir` are not ours."""
        for folder in self._state.glob("*"):
            if re.fullmatch("frozen|[0-9a-f]{32}", folder.name):
                make_private(folder)

    def _budget_bytes(self, device: torch.device) -> int | None:
        if values.is_auto(self.memory_budget):
            return memory.auto_budget(device)
        try:
            return parse_size(self.memory_budget).size if self.memory_budget else None
        except ValueError as error:
            raise FadeError(f"memory-budget: {error}, or auto.") from None

    def _holdings(self) -> Holdings:
        self.approved.check_columns(self.run_config)
        gone = values.client_numbers(self.run_config.get("withdrawn", ""))
        if str(self.partition_id) in gone.split(", "):
            forget_images(Path(self.data_dir))
        held = task_in(self.run_config).reader().holdings(self.data_dir, self.run_config)
        # An owner who hides updates says nothing more of its examples than it must.
        return Holdings(**held._replace(ranges=() if self.least_group else held.ranges)._asdict())


@lru_cache(maxsize=1)
def _data(
    run_id: int, settings: Settings, spec: DataSpec, device: tuple[str, int] | None
) -> FederatedData:
    """Kept between messages, and shared by all the simulated nodes that one process serves."""
    return load_device_data(*device, settings, spec) if device else load_data(settings, spec)


@lru_cache(maxsize=1)
def _architecture(run_id: int, settings: Settings, spec: DataSpec, blueprint: str) -> Architecture:
    """Kept between a run's messages."""
    return architecture_of(settings, spec, blueprint)
