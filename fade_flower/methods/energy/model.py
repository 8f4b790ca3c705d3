"""A device's time and energy, modelled from its profile.

The network's nanojoules for a bit are those of Woisetschläger et al. (2024, arXiv:2402.05968).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fade_flower.federation.settings.fleet_file import Kind, Profile

# In nanojoules a bit: an edge switch, 3 edge routers, 5 core routers, 2 data-centre switches.
BEYOND_THE_GATEWAY = 352 + 3 * 37 + 5 * 12.6 + 2 * 19.6
GATEWAY_UP, GATEWAY_DOWN = 14_809, 2_160
JOULES_IN_A_KWH = 3.6e6


def network_joules(bytes_down: int, bytes_up: int) -> float:
    down, up = BEYOND_THE_GATEWAY + GATEWAY_DOWN, BEYOND_THE_GATEWAY + GATEWAY_UP
    return 8e-9 * (down * bytes_down + up * bytes_up)


def computing_seconds(profile: Profile, flops: float, pace: float = 1) -> float:
    return flops / (1e9 * profile.gflops * pace)


def computing_watts(profile: Profile, pace: float = 1) -> float | None:
    if profile.watts is None or profile.idle_watts is None:
        return None
    dynamic = profile.watts - profile.idle_watts
    return profile.idle_watts + dynamic * math.pow(pace, profile.power_exponent)


class Demand(NamedTuple):
    """Holds what a job asks of a device."""

    step_flops: int
    bytes_down: int
    bytes_up: int


@dataclass(frozen=True)
class Effort:
    """Describes one device at one job."""

    kind: Kind
    demand: Demand
    steps: float
    pace: float = 1
    """This is its frequency, as a share of the highest."""
    signal: float = 1
    """This is its transmit power, as a share of the highest."""

    @property
    def mhz(self) -> float | None:
        return self.kind.mhz and self.pace * self.kind.mhz

    @property
    def radio_watts(self) -> float | None:
        return self.kind.radio_watts and self.signal * self.kind.radio_watts

    @property
    def computing_seconds(self) -> float:
        return computing_seconds(self.kind, self.steps * self.demand.step_flops, self.pace)

    @property
    def upload_seconds(self) -> float:
        return 8e-6 * self.demand.bytes_up / (self.kind.up_mbps * math.sqrt(self.signal))

    @property
    def other_seconds(self) -> float:
        download = 8e-6 * self.demand.bytes_down / self.kind.down_mbps
        return download + self.kind.start_seconds + self.upload_seconds

    @property
    def seconds(self) -> float:
        return self.computing_seconds + self.other_seconds

    @property
    def radio_joules(self) -> float:
        return (self.radio_watts or 0) * self.upload_seconds

    @property
    def joules(self) -> float:
        """Return the joules from the job's sending to its reply, or NaN if the profile gives no
        power.
        """
        computing = (computing_watts(self.kind, self.pace) or math.nan) * self.computing_seconds
        return computing + (self.kind.idle_watts or 0) * self.other_seconds + self.radio_joules
