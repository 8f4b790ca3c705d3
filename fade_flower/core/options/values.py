"""Numbers and names as people type them. Each parser raises ValueError with the remedy."""

import math
import re
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fade_flower.core.file_names import legible
from fade_flower.errors import unknown_choice

AUTO = "auto"
LIBRARIES = ("timm", "torchvision", "hf")
MAX_SIDE, MAX_CHANNELS = 1024, 64
MAX_STEPS = 100_000


def number(value: object) -> float:
    """Read `0.15`, `"0.15"`, `"8/255"` or `"15%"`."""
    text = str(value).strip()
    top, slash, bottom = (f"{text[:-1]}/100" if text.endswith("%") else text).partition("/")
    try:
        result = float(top) / (float(bottom) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{value!r} is not a number. Write it like 0.05, 8/255 or 15%") from None
    if not math.isfinite(result):
        raise ValueError(f"{value!r} is not a finite number")
    return result


def whole_number(value: object) -> int:
    text = str(value).strip()
    if len(text.partition(".")[2]) == 3 and isinstance(value, str):
        raise ValueError(f"{value!r} is ambiguous. Write whole numbers without separators")
    try:
        result = number(value)
    except ValueError:
        result = math.nan
    if not result.is_integer():
        raise ValueError(f"{value!r} is not a whole number. Write it in plain digits, like 1000")
    return int(result)


def is_auto(value: object) -> bool:
    return value is None or str(value).strip().lower() == AUTO


def number_or_auto(value: object) -> float | None:
    return None if is_auto(value) else number(value)


def plain_name(value: object) -> str:
    return str(value).strip().lower().replace("_", "-")


def one_of(names: Sequence[str]) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (name := plain_name(value)) not in names:
            raise ValueError(unknown_choice(str(value), names))
        return name

    return parse


def threat(value: object) -> str:
    """Read the name of a norm, which may also be written as `L-inf` or `L_2`."""
    return one_of(("linf", "l2"))(plain_name(value).replace("-", ""))


def none_if_auto(value: object) -> object:
    return None if is_auto(value) else value


def client_numbers(value: object) -> str:
    words = re.split(r"[,;\s]+", str(value))
    if not all(re.fullmatch(r"[0-9]{0,9}", word) for word in words):
        raise ValueError(f"{value!r} is not a list of clients' numbers. Write it like '3, 17'")
    return ", ".join(map(str, sorted({int(word) for word in words if word})))


def shipped_or_path(names: Sequence[str]) -> Callable[[object], str]:
    return lambda value: plain_name(value) if plain_name(value) in names else path(value)


def shipped_or_own(names: Sequence[str], advice: str) -> Callable[[object], str]:
    """Return a parser of a shipped name or of `package.module:name`.

    `folder/file.py` is read as a module.
    """

    def parse(value: object) -> str:
        module, colon, function = str(value).strip().rpartition(":")
        if not colon and not function.endswith(".py"):
            if plain_name(value) in names:
                return plain_name(value)
            raise ValueError(f"{unknown_choice(str(value), names)}, or name {advice}")
        module = module.removeprefix("./").removesuffix(".py").replace("/", ".")
        if not all(word.isidentifier() for word in (*module.split("."), function)):
            raise ValueError(f"{value!r} does not name {advice}")
        return f"{module}:{function}"

    return parse


def hugging_face_name(name: str) -> str:
    """Return `hf:NAME`. A folder becomes an absolute path, as any other does."""
    is_folder = name.startswith((".", "~", "/")) or Path(name).is_dir()
    return f"hf:{path(name) if is_folder else name}"


def model_name(names: Sequence[str], advice: str) -> Callable[[object], str]:
    """Return a parser like `shipped_or_own`'s that also takes `library:name`."""

    def parse(value: object) -> str:
        library, _, name = (part.strip() for part in str(value).partition(":"))
        if (library := library.lower()) not in LIBRARIES:
            return shipped_or_own(names, advice)(value)
        if not name:
            raise ValueError(f"{value!r} names no model. Write it like 'timm:resnet18.a1_in1k'")
        return hugging_face_name(name) if library == "hf" else f"{library}:{name}"

    return parse


def trainable(value: object) -> str:
    kind, _, layer = (part.strip() for part in str(value).partition("="))
    if kind.lower() == "from" and layer:
        return f"from={layer}"
    if (name := plain_name(value)) not in ("all", "lora"):
        raise ValueError(unknown_choice(str(value), ("all", "lora", "from=LAYER")))
    return name


def image_size(value: object) -> tuple[int, int] | None:
    """Read a size such as `32`, or height by width as `48x64`."""
    if is_auto(value):
        return None
    sides = [whole_number(side) for side in re.split("[x\u00d7*]", str(value).lower(), maxsplit=1)]
    if not all(1 <= side <= MAX_SIDE for side in sides):
        raise ValueError(f"each side must be from 1 to {MAX_SIDE} pixels, not {value!r}")
    return sides[0], sides[-1]


def names(value: object) -> str:
    return ", ".join(str(value).replace(",", " ").split())


def path(value: object) -> str:
    """Return an absolute path, since the apps may run in another directory. Empty stays empty."""
    text = str(value).strip()
    if any(ord(character) < 32 for character in text):
        raise ValueError(
            f"{text!r} holds a control character. In TOML, put a path in 'single quotes'"
        )
    whole = str(Path(text).expanduser().resolve()) if text else ""
    if legible(whole) != whole:
        raise ValueError(f"{legible(whole)} has a name that is not UTF-8. Rename it")
    return whole


def options(text: str) -> dict[str, Any]:
    """Read inline TOML, with or without its braces, as keyword arguments."""
    body = text.strip().removeprefix("{").removesuffix("}").strip().removesuffix(",")
    try:
        table = tomllib.loads(f"options = {{{body}}}")["options"]
    except tomllib.TOMLDecodeError:
        raise ValueError(
            f"{text!r} is not inline TOML. Write it like \"eta = 0.01, name = 'text', on = true\""
        ) from None
    return {key.replace("-", "_"): value for key, value in table.items()}


def options_text(value: object) -> str:
    options(text := str(value).strip())
    return text


@dataclass(frozen=True)
class Steps:
    """Holds a count, or a range such as `2..8` from which each client draws its own."""

    least: int
    most: int

    @classmethod
    def parse(cls, value: object) -> "Steps":
        if isinstance(value, Steps):
            return value
        ends = re.fullmatch(r"\s*(\d+)\s*(?:\.\.|-|\u2013|to)\s*(\d+)\s*", str(value))
        least, most = map(whole_number, ends.groups() if ends else (value, value))
        if not 1 <= least <= most <= MAX_STEPS:
            raise ValueError(
                f"should be from 1 to {MAX_STEPS}, or a rising range such as '2..8', not {value!r}"
            )
        return cls(least, most)

    def written(self) -> int | str:
        return self.most if self.least == self.most else f"{self.least}..{self.most}"


@dataclass(frozen=True)
class PerCut:
    """Holds a value for every cut, with exceptions: `"4/255, conv6: 3/255"`.

    None stands for auto.
    """

    default: float | None = None
    named: tuple[tuple[str, float], ...] = ()

    @classmethod
    def parse(cls, value: object) -> "PerCut":
        if isinstance(value, PerCut):
            return value
        values: dict[str, float | None] = {}
        for item in filter(str.strip, str(value).split(",")):
            cut, _, text = (part.strip() for part in item.rpartition(":"))
            if cut in values:
                raise ValueError(
                    f"{value!r} gives {cut or 'the default'} twice. "
                    "Write it like '0.06, conv3: 0.04', with a point for decimals"
                )
            values[cut] = amount = number(text) if cut else number_or_auto(text)
            if amount is not None and amount < 0:
                raise ValueError(f"{text} is negative")
        default = values.pop("", None)
        return cls(default, tuple(sorted((c, v) for c, v in values.items() if v is not None)))

    def at(self, cut: str, auto: float) -> float:
        return dict(self.named).get(cut, auto if self.default is None else self.default)

    def written(self) -> float | str:
        default = AUTO if self.default is None else self.default
        named = [f"{cut}: {value}" for cut, value in self.named]
        return ", ".join([str(default), *named]) if named else default
