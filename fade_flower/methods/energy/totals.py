"""The entries that a round adds to its line of metrics, and their totals over a run."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fade_flower.federation.settings import Settings
from fade_flower.methods.energy.model import JOULES_IN_A_KWH

MODELLED, NOT_MEASURED = "modelled", "not measured"
PARTS = ("computing", "idle", "radio", "communication", "validation")


class Figure(NamedTuple):
    joules: float | None = None
    source: str = NOT_MEASURED

    @classmethod
    def modelled(cls, watts: float | None, seconds: float) -> "Figure":
        return cls() if watts is None else cls(watts * seconds, MODELLED)

    def entries(self, part: str) -> dict[str, Any]:
        joules = None if self.joules is None else float(f"{self.joules:.7g}")
        return {f"{part}_joules": joules, f"{part}_source": self.source}


class Account:
    """Adds entries up. What is unknown adds nothing, and marks the sum as incomplete."""

    def __init__(self, entries: Iterable[Mapping[str, Any]] = ()) -> None:
        self.joules: dict[str, float] = {}
        self.sources = defaultdict[str, set[str]](set)
        self.bytes_down = self.bytes_up = 0
        self.add(entries)

    def add(self, entries: Iterable[Mapping[str, Any]]) -> None:
        for entry in entries:
            self.bytes_down += entry.get("bytes_down", 0)
            self.bytes_up += entry.get("bytes_up", 0)
            for part in (part for part in PARTS if f"{part}_source" in entry):
                self.sources[part].add(entry[f"{part}_source"])
                if (joules := entry[f"{part}_joules"]) is not None:
                    self.joules[part] = self.joules.get(part, 0) + joules

    @property
    def total(self) -> float:
        return sum(self.joules.values())

    def priced(self, settings: Settings) -> dict[str, Any]:
        kwh = self.total / JOULES_IN_A_KWH
        return {
            "total_joules": self.total,
            "complete": not any(NOT_MEASURED in each for each in self.sources.values()),
            "cost": kwh * settings.energy_price,
            "co2e_grams": kwh * settings.carbon_intensity,
        }


def entries_of(energy: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [*energy["clients"], *filter(None, [energy.get("validation")])]


class Totals:
    """Holds a run's totals so far."""

    def __init__(self) -> None:
        self.account, self.validations = Account(), 0
        self._trained_until: float | None = 0
        self._validated_until = 0.0

    def add(self, line: Mapping[str, Any]) -> None:
        energy = line["energy"]
        validation = energy.get("validation", {})
        self.account.add(entries_of(energy))
        self.validations += bool(validation)
        if self._trained_until is None or energy["simulated_seconds"] is None:
            self._trained_until = None
            return
        now = max(self._trained_until + energy["simulated_seconds"], self._validated_until)
        self._validated_until = now + (validation.get("simulated_seconds") or 0)
        self._trained_until = now if validation.get("beside") else self._validated_until

    @property
    def simulated_seconds(self) -> float | None:
        return None if self._trained_until is None else self._validated_until

    def summary(self, settings: Settings) -> dict[str, Any]:
        account = self.account
        return {
            "bytes_down": account.bytes_down,
            "bytes_up": account.bytes_up,
            **{f"{part}_joules": account.joules.get(part) for part in PARTS},
            "communication_joules": account.joules.get("communication", 0),
            "sources": {p: sorted(account.sources.get(p, [NOT_MEASURED])) for p in PARTS},
            **account.priced(settings),
            "simulated_seconds": self.simulated_seconds or None,
            "validations": self.validations,
        }
