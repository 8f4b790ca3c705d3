"""This machine's sensor of power or energy: Jetson's rails, NVML, or RAPL."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch

SYS = Path("/sys")
THOR = ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0")
# Each board's rails that add up to the whole module. Its other rails lie inside these.
TOTALS = (("VDD_IN",), ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"), THOR)
# A one-second average lags by half a second, which is a twentieth of this.
LEAST_SECONDS_IF_AVERAGED = 10


class Sensor(ABC):
    name: str
    least_seconds: float
    """A shorter window says nothing."""
    part: str = ""
    """Which one of its kind, where a machine has several."""
    seconds_between_samples: float = 0.5

    @abstractmethod
    def increments(self) -> Iterator[float]:
        """Yield 0, and then the joules since the value before. A failed read raises OSError."""


@dataclass
class PowerSensor(Sensor):
    name: str
    watts: Callable[[], float]
    part: str = ""
    least_seconds: float = 1
    seconds_between_samples: float = 0.1

    def increments(self) -> Iterator[float]:
        then, before = time.monotonic(), self.watts()
        yield 0
        while True:
            now, watts = time.monotonic(), self.watts()
            yield (now - then) * (before + watts) / 2
            then, before = now, watts


@dataclass
class Rapl(Sensor):
    zones: list[Path]
    name: str = "RAPL"
    least_seconds: float = 0.02

    def increments(self) -> Iterator[float]:
        wraps = [_number(zone / "max_energy_range_uj") for zone in self.zones]
        before = self._counts()
        yield 0
        while True:
            counts = self._counts()
            yield 1e-6 * sum((c - b) % w for b, c, w in zip(before, counts, wraps, strict=True))
            before = counts

    def _counts(self) -> list[int]:
        return [_number(zone / "energy_uj") for zone in self.zones]


def _number(file: Path) -> int:
    try:
        return int(file.read_bytes())
    except ValueError:
        raise OSError(f"{file} holds no number") from None


def jetson(sys: Path) -> Sensor | None:
    labels = sys.glob("bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[1-3]_label")
    rails = {label.read_text().strip(): (label.parent, label.name[2]) for label in labels}

    def watts(chip: Path, channel: str) -> float:
        volts, amps = (_number(chip / f"{kind}{channel}_input") for kind in ("in", "curr"))
        return 1e-6 * volts * amps

    names = next((names for names in TOTALS if rails.keys() >= set(names)), None)
    # Thor's total, VIN, is on a chip of the carrier board, which not every carrier has.
    if names == THOR and (vin := next(sys.glob("bus/i2c/drivers/ina238/*/hwmon/hwmon*"), None)):
        return PowerSensor("INA238", lambda: watts(vin, "1"))
    return PowerSensor("INA3221", lambda: sum(watts(*rails[n]) for n in names)) if names else None


def rapl(sys: Path) -> Sensor | None:
    """Return a sensor of each package and its memory, if RAPL is there.

    Cores lie inside a package, and `psys` around them all.
    """
    names = sorted(sys.glob("class/powercap/intel-rapl:*/name"))
    zones = [name.parent for name in names if name.read_text().startswith(("package", "dram"))]
    return Rapl(zones) if zones else None


def nvml(device: torch.device) -> Sensor | None:
    """Return a sensor of the whole card, if the device is one.

    It goes by the card's power, since the counter of energy moves too slowly.
    """
    if device.type != "cuda":
        return None
    import pynvml

    # NVML numbers the cards in its own way, whichever ones this process is shown.
    card = f"GPU-{torch.cuda.get_device_properties(device).uuid}"

    def watts(milliwatts: Callable[[object], int]) -> float:
        try:
            return milliwatts(pynvml.nvmlDeviceGetHandleByUUID(card)) / 1000
        except pynvml.NVMLError as error:
            raise OSError(str(error)) from None

    def instant(handle: object) -> int:
        [field] = pynvml.nvmlDeviceGetFieldValues(handle, [pynvml.NVML_FI_DEV_POWER_INSTANT])
        if field.nvmlReturn != pynvml.NVML_SUCCESS:
            raise pynvml.NVMLError(field.nvmlReturn)
        return int(field.value.uiVal)

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
    # Old drivers lack this field, and so does the old package that also installs as pynvml.
    with suppress(OSError, AttributeError):
        watts(instant)
        return PowerSensor("NVML", partial(watts, instant), card)
    # On Ampere and later cards, but for the A100, this one is an average over a second.
    averaged = partial(watts, pynvml.nvmlDeviceGetPowerUsage)
    return PowerSensor("NVML", averaged, card, LEAST_SECONDS_IF_AVERAGED)


@cache
def sensor_for(device: torch.device, sys: Path = SYS) -> Sensor | None:
    """Return the first sensor that can be read. RAPL would miss most of what a GPU's work takes."""
    for find in (jetson, rapl if device.type == "cpu" else lambda _: nvml(device)):
        with suppress(OSError):
            if sensor := find(sys):
                next(sensor.increments())
                return sensor
    return None
