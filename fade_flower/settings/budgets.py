"""The `budgets` setting: which share of the clients can afford what."""

import re
from dataclasses import dataclass

from fade_flower.errors import nearest
from fade_flower.settings.values import number

EXAMPLE = "'20%:full, 80%:2-modules'"
# Three shares of 33.3% are meant to add up.
SHARE_TOLERANCE = 0.0011


@dataclass(frozen=True)
class Modules:
    """Room for one module of the most even `count`-way cut."""

    count: int

    def __str__(self) -> str:
        return "full" if self.count == 1 else f"{self.count}-modules"


Budget = Modules


def parse_budget(text: str) -> Budget:
    word = text.strip().lower()
    if word == "full":
        return Modules(1)
    if match := re.fullmatch(r"([1-9]\d{0,3})[-_ ]?modules?", word):
        return Modules(int(match[1]))
    guess = nearest(word, ["full", "2-modules", "3-modules"])
    raise ValueError(f"{text.strip()!r} is not a budget. Did you mean {guess!r}?")


@dataclass(frozen=True)
class Budgets:
    shares: tuple[tuple[float, Budget], ...]

    @classmethod
    def parse(cls, value: object) -> "Budgets":
        if isinstance(value, Budgets):
            return value
        items = [item for item in str(value).split(",") if item.strip()]
        if len(items) == 1 and ":" not in items[0]:
            items = [f"100%:{items[0]}"]
        if not items or not all(":" in item for item in items):
            raise ValueError(
                f"{value!r} is not a list of share:budget pairs. "
                f"Write it like {EXAMPLE}, with a point for decimals"
            )
        pairs = (item.split(":", 1) for item in items)
        shares = tuple((round(number(share), 10), parse_budget(text)) for share, text in pairs)
        if any(share < 0 for share, _ in shares):
            raise ValueError("a share is negative")
        if abs((total := sum(share for share, _ in shares)) - 1) > SHARE_TOLERANCE:
            raise ValueError(
                f"the shares add up to {total * 100:g}%, not 100%. Write it like {EXAMPLE}"
            )
        return cls(shares)

    def __str__(self) -> str:
        return ", ".join(f"{share * 100:.10g}%:{budget}" for share, budget in self.shares)
