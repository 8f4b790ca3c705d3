"""Each device's frequency, transmit power and steps, for the least of the largest cost.

The cost is `(E + N + time_weight * T) / (1 - theta)`, with `steps = K log(1 / theta)`, and N the
network's energy. For given steps it separates by device, and each device's best choices lie on one
curve: the closed form's, for every price that a second might have. So one root keeps the limits,
and one search finds theta.

The model and the shared theta come from "Multi-Resource Allocation for On-Device Distributed
Federated Learning Systems". We add `per-device`, the network's energy and the idle power, and cap
the whole job's energy instead of the upload's.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from fade_flower.core.options.values import MAX_STEPS
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.fleet_file import Kind
from fade_flower.methods.energy.model import Demand, Effort, network_joules

# Beyond 5 K steps theta is under 1%, so more steps can gain nothing.
MOST_STEPS_OVER_USUAL = 5
# The logarithms of prices at which any device is at its thriftiest, and at its quickest.
THRIFTY, QUICK = -30.0, 30.0

Task = tuple[Kind, Demand]


@dataclass(frozen=True)
class Aim:
    usual_steps: int
    """K: the steps at which theta is 1/e."""
    time_weight: float
    deadline: float = math.inf
    energy_cap: float = math.inf

    @classmethod
    def of(cls, settings: Settings, usual_steps: int) -> Self:
        cap = settings.energy_cap or math.inf
        return cls(usual_steps, settings.time_weight, settings.round_deadline, cap)

    def cost(self, effort: Effort) -> float:
        theta = math.exp(-effort.steps / self.usual_steps)
        network = network_joules(effort.demand.bytes_down, effort.demand.bytes_up)
        return (effort.joules + network + self.time_weight * effort.seconds) / (1 - theta)


def at_price(task: Task, steps: float, price: float) -> Effort:
    """Return the effort with the least `E + price * T`.

    Idle power is drawn for all of T, so it adds to the price.
    """
    kind, demand = task
    assert kind.watts is not None
    assert kind.idle_watts is not None
    price, zeta = price + kind.idle_watts, kind.power_exponent
    pace = math.pow(price / ((kind.watts - kind.idle_watts) * (zeta - 1)), 1 / zeta)
    least = kind.least_mhz / kind.mhz if kind.least_mhz and kind.mhz else 1
    signal = min(1, price / kind.radio_watts) if kind.radio_watts else 1
    return Effort(kind, demand, steps, min(1, max(least, pace)), signal)


def within_limits(task: Task, steps: float, aim: Aim) -> Effort | None:
    """Return the best effort within the deadline and the cap, or None if no price keeps both.

    Time falls as the price rises, and energy grows.
    """
    from scipy.optimize import brentq  # Most runs need no SciPy.

    def at(log_price: float) -> Effort:
        return at_price(task, steps, math.exp(log_price))

    if at(QUICK).seconds > aim.deadline or at(THRIFTY).joules > aim.energy_cap:
        return None
    # Each root is nudged to the side on which its limit holds.
    effort = at(own := math.log(aim.time_weight))
    if effort.seconds > aim.deadline:
        effort = at(brentq(lambda x: at(x).seconds - aim.deadline, own, QUICK) + 1e-9)
    elif effort.joules > aim.energy_cap:
        effort = at(brentq(lambda x: at(x).joules - aim.energy_cap, THRIFTY, own) - 1e-9)
    return effort if effort.seconds <= aim.deadline and effort.joules <= aim.energy_cap else None


def allocate(tasks: Mapping[str, Task], aim: Aim, *, shared: bool) -> dict[str, Effort]:
    """Return the effort for each task, under the name that a refusal gives it.

    With `shared`, all devices have one theta.
    """
    for name, task in tasks.items():
        _check(name, task, aim)
    if not shared:
        return {name: _best((task,), aim)[task] for name, task in tasks.items()}
    best = _best(tuple(sorted(set(tasks.values()), key=repr)), aim) if tasks else {}
    return {name: best[task] for name, task in tasks.items()}


@lru_cache(maxsize=4096)
def _best(tasks: Sequence[Task], aim: Aim) -> dict[Task, Effort]:
    def efforts(steps: float) -> list[Effort | None]:
        return [within_limits(task, steps, aim) for task in tasks]

    def largest_cost(steps: float) -> float:
        return max(aim.cost(effort) if effort else math.inf for effort in efforts(steps))

    choices = range(1, min(MAX_STEPS, MOST_STEPS_OVER_USUAL * aim.usual_steps) + 1)
    most = bisect_right(choices, False, key=lambda steps: None in efforts(steps))
    found = efforts(_whole_minimum(largest_cost, most))
    return {task: effort for task, effort in zip(tasks, found, strict=True) if effort}


def _whole_minimum(cost: Callable[[float], float], most: int) -> int:
    from scipy.optimize import minimize_scalar

    found = minimize_scalar(cost, bounds=(1, most), method="bounded", options={"xatol": 0.01})
    steps = float(found.x)
    return min(math.floor(steps), math.ceil(steps), key=cost)


def _check(name: str, task: Task, aim: Aim) -> None:
    if task[0].watts is None:
        raise FadeError(f"allocation: the fleet file gives no watts for {name}.")
    if within_limits(task, 1, aim):
        return
    if (seconds := at_price(task, 1, math.exp(QUICK)).seconds) > aim.deadline:
        raise FadeError(
            f"round-deadline: {name} needs {seconds:.5g} s for one step at full speed, "
            f"more than {aim.deadline:g}. Raise it, or lower batch-size or attack-steps."
        )
    thriftiest = within_limits(task, 1, Aim(1, math.exp(THRIFTY), aim.deadline))
    assert thriftiest
    raise FadeError(
        f"energy-cap: {name} needs {thriftiest.joules:.5g} J for one step within round-deadline, "
        f"more than {aim.energy_cap:g}. Raise it, or lower batch-size or attack-steps."
    )
