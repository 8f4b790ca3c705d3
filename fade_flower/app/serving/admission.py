"""Agreeing with the devices on what the images are, and checking that each can take part."""

import logging
from itertools import repeat

from fade_flower.app.data import names
from fade_flower.app.data.bounds import FULL_RANGE, agreed_bounds
from fade_flower.app.data.readers import reader_for
from fade_flower.app.run_model.layout import sized
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.recording import DEVICE_BUDGETS
from fade_flower.app.runs.trained import read_spec
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.training.memory_plan import PLAIN
from fade_flower.errors import FadeError, did_you_mean
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.server.disk_limits import plan_for
from fade_flower.federation.server.roster import Roster
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.device_disk import too_little_room
from fade_flower.federation.wire.messages import NodeInfo

log = logging.getLogger(__name__)

NO_IMAGES = "it has no data: give it a data-dir in --node-config, or set data-dir for the run"


def agree_on_images(roster: Roster) -> DataSpec:
    """Return every class that any device has, and a typical size.

    A resumed run keeps what it had.
    """
    settings = roster.settings
    if settings.resume and (folder := RunFolder(settings.output_dir)).checkpoint.exists():
        return read_spec(folder)
    roster.gather()
    held = [node_info.holdings for node_info in roster.nodes.values() if node_info.holdings]
    if not held:
        raise FadeError(
            f"data-dir: dataset = {settings.dataset!r} needs it, since no node has data of its own."
        )
    classes = names.agreed_classes((name for h in held for name in h.classes), "The federation")
    if len(classes) < 2:
        raise FadeError(f"The devices have only the class {classes[0]!r}.")
    shapes = [holdings.shape for holdings in held]
    shape = reader_for(settings.modality).agreed_shape(shapes, sized(settings))
    if settings.hold_out == "position":
        return DataSpec(shape, classes)
    told = (
        pair for h in held for pair in zip(h.classes, h.ranges or repeat(FULL_RANGE), strict=False)
    )
    return DataSpec(shape, classes, agreed_bounds(told, classes, settings))


def asks_for_budgets(settings: Settings) -> bool:
    """Return whether `budgets` was left at its default.

    The default of `budgets` is meant for a simulation, so devices are planned by their own.
    """
    return settings.budgets == Settings().budgets


def budgets_of_devices(roster: Roster) -> dict[int, int]:
    """Return each device's, if all have one. A resumed run keeps those that it was planned for."""
    settings = roster.settings
    if settings.resume and (folder := RunFolder(settings.output_dir)).checkpoint.exists():
        return dict(folder.read_summary().get(DEVICE_BUDGETS, ()))
    if not asks_for_budgets(settings):
        return {}
    if not roster.nodes:
        roster.gather()
    clients = sorted(roster.devices.keys() - settings.withdrawn_clients)
    budgets = {client: budget for client in clients if (budget := roster.own_budget(client))}
    return budgets if len(budgets) == len(clients) else {}


def check_node(experiment: Experiment, node_info: NodeInfo) -> None:
    """Raise FadeError if this node cannot do what the run would ask of it."""
    if node_info.holdings is None and experiment.data is None:
        raise FadeError(NO_IMAGES)
    if node_info.simulated_nodes:
        return
    plan = plan_for(experiment, node_info)
    costs = plan.own(experiment.costs)
    stored = [costs.weights(m, PLAIN).frozen for m, own in plan.memory_plan.items() if own.stores]
    evaluates = experiment.data is None or experiment.settings.is_personal
    if evaluates and plan.evaluation(experiment.costs)[1].stores:
        stored.append(sum(layer.matrix_bytes for layer in experiment.architecture.layers))
    if node_info.cache_bytes is not None and max(stored, default=0) > node_info.cache_bytes:
        raise FadeError(too_little_room(max(stored), node_info.cache_bytes))
    _warn_of_other_classes(experiment, node_info)


def _warn_of_other_classes(experiment: Experiment, node_info: NodeInfo) -> None:
    classes, holdings = experiment.architecture.spec.classes, node_info.holdings
    own = holdings.classes if holdings and experiment.settings.task.reads_labels else ()
    known = set(map(names.key, classes))
    if others := [name for name in own if names.key(name) not in known]:
        log.warning(
            "Client %d leaves out the classes that the run does not have: %s.%s",
            node_info.partition_id,
            names.listed(list(map(repr, others))),
            did_you_mean(others[0], classes),
        )
