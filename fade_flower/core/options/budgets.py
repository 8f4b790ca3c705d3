"""The `budgets` setting: which share of the clients can afford what."""

import math
import re
from dataclasses import dataclass

from pydantic import ByteSize, TypeAdapter

from fade_flower.core.options.values import number
from fade_flower.errors import did_you_mean

EXAMPLE = "'20%:full, 80%:2-modules'"
# Three shares of 33.3% are meant to add up.
SHARE_TOLERANCE = 0.0011
UNITS = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6, "KiB": 2**10, "kB": 10**3, "B": 1}


@dataclass(frozen=True)
class Modules:
    """Stands for the most even cut into `count` modules, and the memory that one of them takes."""

    count: int

    def __str__(self) -> str:
        return "full" if self.count == 1 else f"{self.count}-modules"


@dataclass(frozen=True)
class Bytes:
    """Gives the training memory, beside the runtime's fixed cost."""

    size: int

    def __str__(self) -> str:
        """Return the shortest text that reads back as the same size, in bytes only if need be."""
        forms = (
            f"{self.size / factor:.{decimals}f}{unit}"
            for unit, factor in UNITS.items()
            for decimals in range(7)
            if self.size >= factor
        )
        exact = (form for form in forms if parse_size(form) == self)
        return min(exact, key=lambda form: (form[-2].isdigit(), len(form)))


@dataclass(frozen=True)
class Cuts:
    """Stands for room for one module of the partition that is cut after these layers."""

    names: tuple[str, ...]

    def __str__(self) -> str:
        return "cuts=" + "+".join(self.names)


@dataclass(frozen=True)
class MemoryOf:
    """Stands for the bytes that FADE takes on the most even cut into `count` modules.

    It implies no cut.
    """

    count: int

    def __str__(self) -> str:
        return f"memory-of-{self.count}-modules"


Budget = Modules | Bytes | Cuts | MemoryOf


def size_text(size: int) -> str:
    """Return a size as text, rounded up so that a need can be typed back as a budget."""
    unit = "GiB" if size >= 10 * 2**30 else "MiB"
    return f"{math.ceil(10 * size / UNITS[unit]) / 10:g}{unit}"


def parse_size(text: str) -> Bytes:
    if not re.fullmatch(r"\d*\.?\d+\s*([kmgt]i?b?|b)", text.strip(), re.IGNORECASE):
        raise ValueError(f"{text.strip()!r} is not a size. Write it like 64MiB, 64 MB or 1.5g")
    size = TypeAdapter(ByteSize).validate_python(text.strip().lower().removesuffix("b") + "b")
    if not 0 < size < 2**50:
        raise ValueError(f"{text.strip()!r} is no machine's memory")
    return Bytes(int(size))


def parse_limit(value: object) -> int:
    """Return the bytes of a size that may also be 0. Any other needs its unit."""
    text = str(value).strip()
    if re.fullmatch(r"0+(\.0+)?\s*([kmgt]i?)?b?", text, re.IGNORECASE):
        return 0
    return parse_size(text).size


def parse_budget(text: str) -> Budget:
    word = text.strip().lower()
    if word == "full":
        return Modules(1)
    if match := re.fullmatch(r"(memory[-_ ]of[-_ ])?([1-9]\d{0,3})[-_ ]?modules?", word):
        return (MemoryOf if match[1] else Modules)(int(match[2]))
    if match := re.fullmatch(r"cuts?\s*=(.+)", text.strip(), re.IGNORECASE):
        return Cuts(tuple(name.strip() for name in match[1].split("+")))
    if word == "auto":
        raise ValueError("'auto' is for a device to say: --node-config \"memory-budget='auto'\"")
    if re.fullmatch(r"[-\d.]+\s*\w{0,3}", word):
        return parse_size(text)
    examples = ["full", "2-modules", "64MiB", "cuts=conv2+conv4"]
    hint = did_you_mean(word, examples) or f" Write it like {', '.join(examples)}"
    raise ValueError(f"{text.strip()!r} is not a budget.{hint}")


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
