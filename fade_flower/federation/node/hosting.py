"""What a node knows of itself: whom it hosts, on which images, and in how much memory."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from flwr.app import ConfigRecord, RecordDict

from fade_flower.core import memory
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.disks import DiskUse, is_memory, scratch_folder
from fade_flower.core.files import make_private, state_home
from fade_flower.core.footprint import Allowance
from fade_flower.core.hardware import gpu_of, has_gpu_files, pick_device
from fade_flower.core.models.architecture import Architecture
from fade_flower.core.options.budgets import parse_limit
from fade_flower.core.reuse import reusing_memory
from fade_flower.core.runtime_cost import job_budget, measure_fixed_cost
from fade_flower.core.training.engines import engine_within
from fade_flower.core.training.ways.way import Engine
from fade_flower.errors import FadeError
from fade_flower.federation.data.federated import FederatedData
from fade_flower.federation.node.approved import Approved
from fade_flower.federation.node.client_store import ClientStore
from fade_flower.federation.node.frozen_cache import DiskCache, Take, memory_cache
from fade_flower.federation.node.ledger import Ledger
from fade_flower.federation.node.outbox import Outbox
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.device_disk import OUTBOX_FOLDER, daily_bytes
from fade_flower.federation.wire.frozen import CACHED, changing_in, size_in
from fade_flower.federation.wire.held_back import held_back
from fade_flower.federation.wire.messages import Holdings, NodeInfo, StorePlace, TrainRequest

FLOOR = "least-group"


@dataclass(frozen=True)
class Host(ABC):
    run_id: int
    partition_id: int
    simulated_nodes: int | None
    data_dir: str
    state_dir: str
    memory_budget: str
    cache_size: str
    daily_writes: str
    keeps_to_cpu: bool
    run_config: Mapping[str, object]
    least_group: int
    credentials: str
    """The file of the key with which it proves that it is of the fleet."""
    approved: Approved

    def node_info(self) -> NodeInfo:
        device, fixed_bytes = pick_device("cpu" if self.keeps_to_cpu else "auto"), 0
        if not self.simulated_nodes:  # First, so that `auto` counts none of it as free.
            self._protect_state()
            self.tune_memory()
            fixed_bytes = measure_fixed_cost(device)
        node_info = NodeInfo(
            partition_id=self.partition_id,
            simulated_nodes=self.simulated_nodes,
            device=device.type,
            gpu=gpu_of(device),
            fixed_bytes=fixed_bytes,
            memory_budget=self.budget_bytes(device, fixed_bytes),
            holdings=self.holdings(),
            has_idle_gpu=device.type == "cpu" and has_gpu_files(),
            least_group=self.least_group,
        )
        return node_info if self.simulated_nodes else self._with_disk(node_info)

    def _with_disk(self, node_info: NodeInfo) -> NodeInfo:
        """Add what a device says of its disk, once it has deleted any reply of an earlier run."""
        self.outbox().clear()
        cache = self.cache()
        room = 0 if is_memory(self._state) else cache.room()
        facts = {"cache_bytes": room, "daily_writes": self._ledger().limit}
        return node_info.model_copy(update=facts | {"cached": frozenset(cache.names())})

    def serve(
        self,
        content: RecordDict,
        work: Callable[[Take], RecordDict],
        planned: DiskUse = DiskUse(),  # noqa: B008
    ) -> RecordDict:
        """Return the reply of `work`, unless a device lacks arrays, or may not write so much."""
        if self.simulated_nodes:
            return memory_cache(self.run_id).serve(content, work)
        self.outbox().clear()
        cache, ledger = replace(self.cache(), job_space=planned.space), self._ledger()
        arriving, lacking = cache.bytes_to_write(content)
        working = max(0, planned.written - sum(map(size_in, changing_in(content))))
        if seconds := ledger.seconds_until(lacking + working):
            reply = held_back(seconds)
            reply[CACHED] = ConfigRecord({"names": cache.names()})
            return reply
        with ledger.counting() as book:
            book(arriving)

            def booked(take: Take) -> RecordDict:
                book(working)
                return work(take)

            return cache.serve(content, booked)

    def refuse_plain_updates(self) -> None:
        if self.least_group:
            raise FadeError(f"{FLOOR}: this device sends only masked or encrypted updates.")

    @abstractmethod
    def data(self, settings: Settings, spec: DataSpec) -> FederatedData: ...

    @abstractmethod
    def architecture(self, settings: Settings, spec: DataSpec, blueprint: str) -> Architecture: ...

    def holdings(self) -> Holdings | None:
        """Return what the node says of its own examples before a run."""
        return None

    def tune_memory(self) -> None:
        (memory.keep_freed_memory if self.simulated_nodes else memory.return_freed_memory)()

    def reusing(self, room: int) -> AbstractContextManager[None]:
        """Return what a device of `fade join` works within, to keep freed memory up to `room`."""
        return reusing_memory(room) if Allowance.given() else nullcontext()

    def engine(self, request: TrainRequest, device: torch.device) -> Engine:
        """Return the engine for a device's job."""
        architecture = self.architecture(request.settings, request.spec, request.blueprint)
        [job] = request.jobs
        return engine_within(job, request.job_bytes, architecture, request.settings, device)

    def store(self, place: StorePlace, *, streams: bool = False) -> ClientStore:
        if self.simulated_nodes:
            return ClientStore(Path(place.folder))
        return ClientStore(self._state / place.run)

    def cache(self) -> DiskCache:
        try:
            return DiskCache(self._state / "frozen", parse_limit(self.cache_size), self._name)
        except ValueError as error:
            raise FadeError(f"cache-size: {error}.") from None

    def outbox(self) -> Outbox:
        return Outbox(self._state / OUTBOX_FOLDER / self._name)

    def _ledger(self) -> Ledger:
        try:
            return Ledger(self._state / "writes" / "ledger.json", daily_bytes(self.daily_writes))
        except ValueError as error:
            raise FadeError(f"daily-writes: {error}.") from None

    @property
    def scratch(self) -> Path:
        """Return where a streamed job puts what does not fit in memory."""
        return scratch_folder() if self.simulated_nodes else self._state / "scratch"

    @property
    def _name(self) -> str:
        """Return what tells this node from others that share its folders."""
        return str(self.partition_id)

    @property
    def _state(self) -> Path:
        return Path(self.state_dir or state_home() / "fade-flower")

    def _protect_state(self) -> None:
        """Make the state that earlier runs have left private.

        Other things in a `state-dir` are not ours.
        """
        for folder in self._state.glob("*"):
            if re.fullmatch("frozen|[0-9a-f]{32}", folder.name):
                make_private(folder)

    def budget_bytes(self, device: torch.device, fixed_bytes: int = 0) -> int | None:
        limit = allowance.limit if (allowance := Allowance.given()) else 0
        fixed_bytes = fixed_bytes or (limit and measure_fixed_cost(device))
        return job_budget(self.memory_budget, limit, fixed_bytes, device)
