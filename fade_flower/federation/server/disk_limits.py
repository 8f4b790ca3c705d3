"""Planning for a node within the limits of its disk."""

import logging

from fade_flower.core.partition.choosing import options_beside, reason
from fade_flower.core.partition.limits import Limits
from fade_flower.core.partition.plans import Plan
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.wire.messages import NodeInfo

log = logging.getLogger(__name__)


def plan_for(experiment: Experiment, node_info: NodeInfo) -> Plan:
    """Return a node's plan, and warn if its disk has decided that. Raise FadeError if none fits."""
    client, costs, disk = node_info.partition_id, experiment.costs, node_info.disk
    means = client, node_info.memory_budget, node_info.gpu
    plan = experiment.plan_of(*means, disk)
    if plan.shown_way is not experiment.plan_of(*means).shown_way:
        options = options_beside(plan, costs, stop_at_chosen=True)
        log.warning(
            "On client %d, the disk decides: %s Its state-dir, cache-size and daily-writes "
            "set these limits",
            *(client, reason(plan, options, costs, Limits(disk=disk))),
        )
    return plan
