"""The page itself: sections of charts, tables and images, all inside one file."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from fade_flower.app.comparison.table import Best
from fade_flower.core.files import write_whole


def data_uri(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


PAIRS = 8
"""A page shows so many examples beside their attacked versions."""


@dataclass(frozen=True)
class Pair:
    """Holds an image beside its adversarial version."""

    label: str
    images: tuple[str, str]
    guesses: tuple[str, str]


@dataclass(frozen=True)
class Section:
    title: str
    """Empty for one line that says what cannot be shown."""
    text: str = ""
    chart: str = ""
    table: Sequence[Sequence[object]] = ()
    """The first row is the header."""
    pairs: Sequence[Pair] = ()
    notes: Sequence[str] = ()
    folded: bool = False
    large_pairs: bool = False
    has_prose: bool = False
    """Its table's cells are sentences, which may wrap."""
    is_private: bool = False
    """It shows the user's own examples, so only the page's owner may read the page."""


def write_page(path: Path, title: str, lead: str, sections: Sequence[Section]) -> Path:
    source = files("fade_flower_assets").joinpath("report.html.jinja").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.tests["best"] = lambda cell: isinstance(cell, Best)
    page = environment.from_string(source).render(title=title, lead=lead, sections=sections)
    is_private = any(section.is_private for section in sections)
    write_whole(path, page.encode(errors="replace"), private=is_private)
    return path
