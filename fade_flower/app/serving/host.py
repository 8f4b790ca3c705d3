"""A node of a run, which has its model from the settings and its examples from files."""

import json
from contextlib import nullcontext, suppress
from functools import cached_property, lru_cache, partial
from importlib import import_module
from pathlib import Path
from typing import Self

from flwr.app import Context

from fade_flower.app.data.cache import cache_root, forget_all_but, forget_images
from fade_flower.app.data.findings import as_device
from fade_flower.app.data.loading import load_data, load_device_data
from fade_flower.app.data.readers import reader_for
from fade_flower.app.run_model.layout import architecture_of
from fade_flower.app.serving.telling import Teller
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.architecture import Architecture
from fade_flower.core.options import values
from fade_flower.errors import FadeError, did_you_mean
from fade_flower.federation.data.federated import FederatedData
from fade_flower.federation.node.approved import Approved
from fade_flower.federation.node.hosting import FLOOR, Host
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.device_disk import CACHE_SIZE, DAILY_WRITES
from fade_flower.federation.settings.own_names import RUN_IN_JOBS, own_settings
from fade_flower.federation.settings.tasks import modality_of
from fade_flower.federation.wire.messages import Holdings, NodeInfo
from fade_flower.fleet.device.imports import without_extras

NODE_KEYS = (
    "partition-id",
    "num-partitions",
    "data-dir",
    "state-dir",
    "memory-budget",
    "cache-size",
    "daily-writes",
    FLOOR,
    "credentials",
    "approved",
)


class RunHost(Host):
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
            daily_writes=str(config.get("daily-writes", DAILY_WRITES)),
            keeps_to_cpu=values.plain_name(context.run_config.get("device")) == "cpu",
            run_config=context.run_config,
            least_group=values.whole_number(config.get(FLOOR, 0)),
            credentials=values.path(config.get("credentials", "")),
            approved=Approved(str(config.get("approved", ""))),
        )

    def node_info(self) -> NodeInfo:
        if self.approved.config:
            self._import_as_a_job()
        return super().node_info()

    def _import_as_a_job(self) -> None:
        """Import what each job will, so that it counts as fixed cost. Others report any fault."""
        listed = own_settings(json.loads(self.approved.config)).items()
        modules = [name.partition(":")[0] for key, name in listed if key in RUN_IN_JOBS]
        modules += ["tokenizers"] * (modality_of(self.run_config) == "text")
        modules += ["tenseal"] * (values.plain_name(self.run_config.get("encryption")) == "ckks")
        for module in modules:
            with suppress(Exception):
                import_module(module)

    def data(self, settings: Settings, spec: DataSpec) -> FederatedData:
        data_dir, client = self.data_dir, self.partition_id
        if settings.loads_dataset and self.approved.config and not data_dir:
            raise FadeError("dataset: a device reads only its own data-dir, and this one has none.")
        if not data_dir:
            return _data(self.run_id, settings, spec)
        if (key := (settings, spec)) not in self._own_data:
            with as_device(partial(self._teller.after_job, is_private=settings.is_private)):
                self._own_data[key] = load_device_data(data_dir, client, settings, spec)
        return self._own_data[key]

    @cached_property
    def _own_data(self) -> dict[tuple[Settings, DataSpec], FederatedData]:
        """Return the cache of the device's own data.

        A host lasts for one message, so the next sees what has arrived since.
        """
        return {}

    @property
    def _teller(self) -> Teller:
        return Teller(self._state, self.partition_id, hides_updates=bool(self.least_group))

    def architecture(self, settings: Settings, spec: DataSpec, blueprint: str) -> Architecture:
        with nullcontext() if self.simulated_nodes else without_extras(settings.model):
            return _architecture(self.run_id, settings, spec, blueprint)

    def holdings(self) -> Holdings | None:
        if not self.data_dir:
            return None
        self.approved.check_columns(self.run_config)
        gone = values.client_numbers(self.run_config.get("withdrawn", ""))
        if str(self.partition_id) in gone.split(", "):
            forget_images(Path(self.data_dir))
        if cache_root().is_relative_to(self._state):  # As under `fade join`, it is ours alone.
            forget_all_but(Path(self.data_dir))
        with as_device(partial(self._teller.on_joining, config=self.run_config)):
            held = reader_for(modality_of(self.run_config)).holdings(self.data_dir, self.run_config)
        # An owner who hides updates says nothing more of its examples than it must.
        return Holdings(**held._replace(ranges=() if self.least_group else held.ranges)._asdict())


@lru_cache(maxsize=1)
def _data(run_id: int, settings: Settings, spec: DataSpec) -> FederatedData:
    """Load the data once for all messages, and for all the simulated nodes of this process."""
    return load_data(settings, spec)


@lru_cache(maxsize=1)
def _architecture(run_id: int, settings: Settings, spec: DataSpec, blueprint: str) -> Architecture:
    """Build the architecture once for all of a run's messages."""
    return architecture_of(settings, spec, blueprint)
