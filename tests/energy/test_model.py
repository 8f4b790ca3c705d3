"""The energy model and the allocation, against hand calculations and a grid search."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fade_flower.errors import FadeError
from fade_flower.federation.settings.fleet_file import Kind
from fade_flower.methods.energy.allocation import Aim, allocate
from fade_flower.methods.energy.model import Demand, Effort, network_joules

KEYS = {"gflops": 100, "watts": 15, "idle-watts": 5, "mhz": 1000, "least-mhz": 200}
KEYS |= {"down-mbps": 80, "up-mbps": 20, "radio-watts": 2, "start-seconds": 0.5}
DEMAND = Demand(step_flops=10**10, bytes_down=10**7, bytes_up=5 * 10**6)


def kind(**changes):
    return Kind.model_validate(KEYS | {k.replace("_", "-"): v for k, v in changes.items()})


def alone(device, aim, demand=DEMAND):
    return allocate({"it": (device, demand)}, aim, shared=False)["it"]


def test_a_job_by_hand():
    # At half speed, 40 GFLOP take 0.8 s at 5 + 10/8 W. A quarter of the transmit power halves the
    # rate, so 40 Mbit take 4 s at 0.5 W. With 1 s down and 0.5 s to start, it idles for 5.5 s.
    effort = Effort(kind(), DEMAND, steps=4, pace=0.5, signal=0.25)
    assert effort.seconds == pytest.approx(0.8 + 4 + 1 + 0.5)
    assert effort.joules == pytest.approx(0.8 * 6.25 + 4 * 0.5 + 5.5 * 5)
    assert (effort.mhz, effort.radio_watts) == (500, 0.5)


def test_the_network_by_hand():
    # 352 + 3 * 37 + 5 * 12.6 + 2 * 19.6 = 565.2 nJ a bit, and the gateway's 14,809 or 2,160.
    assert network_joules(bytes_down=0, bytes_up=10**6) == pytest.approx(122.9936)
    assert network_joules(bytes_down=10**6, bytes_up=0) == pytest.approx(21.8016)


def test_without_limits_it_is_the_closed_form():
    # p = wt, and f = (wt / (rho (zeta - 1)))^(1 / zeta) = (2 / (8 * 2))^(1 / 3) = 1 / 2.
    effort = alone(kind(watts=8, idle_watts=0, radio_watts=4), Aim(4, time_weight=2))
    assert (effort.mhz, effort.radio_watts) == pytest.approx((500, 2))


def test_theta_is_the_closed_form():
    # A step costs 0.2 (1 + 2) = 0.6. The network takes 10 * 21.8016 + 5 * 122.9936 = 832.984, and
    # the rest (1 + 180.508) * 2 + 2 * 2 = 367.016. Together that is 1,200, as much as K steps.
    # So x = log(1/theta) minimises (x + 1) / (1 - exp(-x)): exp(x) = x + 2, or x = 1.1462.
    device = kind(watts=8, idle_watts=0, radio_watts=None, start_seconds=180.508)
    assert alone(device, Aim(2000, time_weight=2)).steps == 2292


def grid_costs(device, demand, aim):
    """The least cost at each number of steps, from the paper's equations written out anew."""
    steps = np.arange(1, 5 * aim.usual_steps + 1)[:, None, None]
    pace = np.linspace(0.2, 1, 241)[:, None]
    power = device.radio_watts * np.linspace(0.05, 1, 191) ** 2
    computing = steps * demand.step_flops / (1e9 * device.gflops * pace)
    upload = 8 * demand.bytes_up / (20e6 * np.sqrt(power / device.radio_watts))
    seconds = computing + upload + 8 * demand.bytes_down / 80e6 + 0.5
    joules = 5 * seconds + (device.watts - 5) * pace**3 * computing + power * upload
    cost = (joules + 832.984 + aim.time_weight * seconds) / (1 - np.exp(-steps / aim.usual_steps))
    allowed = (seconds <= aim.deadline) & (joules <= aim.energy_cap)
    return np.where(allowed, cost, np.inf).min(axis=(1, 2))


devices = st.builds(
    kind, gflops=st.floats(20, 400), watts=st.floats(8, 80), radio_watts=st.floats(1, 30)
)
aims = st.builds(
    Aim,
    usual_steps=st.integers(1, 3),
    time_weight=st.floats(0.1, 50),
    deadline=st.floats(4.2, 8) | st.just(math.inf),
    energy_cap=st.floats(40, 120) | st.just(math.inf),
)


@given(st.lists(devices, min_size=1, max_size=3), aims, st.booleans())
def test_no_point_of_a_grid_is_better(fleet, aim, shared):
    tasks = {str(place): (device, DEMAND) for place, device in enumerate(fleet)}
    costs = np.array([grid_costs(device, DEMAND, aim) for device in fleet])
    best = costs.max(axis=0).min() if shared else costs.min(axis=1).max()
    if math.isinf(best):
        return
    efforts = allocate(tasks, aim, shared=shared).values()
    assert 0.98 * best <= max(map(aim.cost, efforts)) <= best * (1 + 1e-9)
    assert all(e.seconds <= aim.deadline and e.joules <= aim.energy_cap for e in efforts)
    assert len({effort.steps for effort in efforts}) == 1 or not shared


def test_a_limit_that_binds_is_met_exactly():
    device, aim = kind(gflops=10, watts=105), Aim(1, time_weight=1)
    assert alone(device, aim).seconds > 5
    assert alone(device, replace(aim, deadline=5)).seconds == pytest.approx(5)
    hasty = replace(aim, time_weight=1000)
    assert alone(device, hasty).joules > 60
    assert alone(device, replace(hasty, energy_cap=60)).joules == pytest.approx(60)


@pytest.mark.parametrize(
    ("aim", "message"),
    [
        (Aim(4, 10, deadline=3), "round-deadline: it needs 3.6 s for one step"),
        # Its radio is at full power, so 3.5 s take 21.5 J. The step takes 0.1 s at 15 W.
        (Aim(4, 10, deadline=3.6000001, energy_cap=20), "energy-cap: it needs 23 J"),
    ],
)
def test_a_limit_that_cannot_be_met_is_named(aim, message):
    with pytest.raises(FadeError, match=message):
        alone(kind(), aim)
