"""The machines that a simulation has, and how its nodes share them out.

As a program, it prints those of the Ray cluster at `RAY_ADDRESS`.
"""

import json
import math
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fade_flower.errors import FadeError

# A node's clients share one GIL.
CORES_A_NODE = 4
SECONDS_TO_CONNECT = 60


class Machine(NamedTuple):
    cores: int
    gpus: int


def _nodes_of(machines: Sequence[Machine]) -> list[tuple[Machine, int]]:
    """Return each machine's number of nodes: one for each GPU or, without any, every four cores."""
    machines = [machine for machine in machines if machine.gpus] or machines
    return [(each, each.gpus or math.ceil(each.cores / CORES_A_NODE)) for each in machines]


def usual_nodes(machines: Sequence[Machine], cohort: int) -> int:
    return min(cohort, sum(count for _, count in _nodes_of(machines)))


def federation_config(
    machines: Sequence[Machine], *, nodes: int | None, cohort: int, starts_ray: bool
) -> str:
    nodes = nodes or usual_nodes(machines, cohort)
    machines, natural = zip(*_nodes_of(machines), strict=True)
    hosted = [math.ceil(nodes * count / sum(natural)) for count in natural]
    # Flower gives all nodes the same share, so it must suit the tightest machine.
    cores = min(machine.cores // count for machine, count in zip(machines, hosted, strict=True))
    values = {
        "num-supernodes": nodes,
        "client-resources-num-cpus": max(1, cores),
        "client-resources-num-gpus": 1 / math.ceil(nodes / sum(natural)) * bool(machines[0].gpus),
    }
    if starts_ray:  # Ray refuses this for a cluster that is already up.
        values["init-args-num-cpus"] = machines[0].cores
    return " ".join(f"{key}={value}" for key, value in values.items())


def survey(environment: Mapping[str, str]) -> list[Machine]:
    """Ask the Ray cluster for its machines.

    This runs in a process apart, since Ray keeps trying for minutes if nobody answers.
    """
    advice = f"RAY_ADDRESS: no Ray cluster answers at {environment['RAY_ADDRESS']}. Start it, or "
    advice += "unset the variable to run on this machine."
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            env=environment,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=SECONDS_TO_CONNECT,
        )
    except subprocess.TimeoutExpired:
        raise FadeError(advice) from None
    if done.returncode:
        raise FadeError(f"{advice} Ray said: {done.stderr.strip()[-500:].rpartition('Error: ')[2]}")
    machines = [Machine(*pair) for pair in json.loads(done.stdout.splitlines()[-1]) if pair[0]]
    if not machines:
        raise FadeError("RAY_ADDRESS: no machine of the cluster offers a CPU.")
    return machines


if __name__ == "__main__":
    import ray

    ray.init(log_to_driver=False)
    offers = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    print(json.dumps([[int(offer.get(kind, 0)) for kind in ("CPU", "GPU")] for offer in offers]))
