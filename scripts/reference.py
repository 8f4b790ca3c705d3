"""Write the manual's pages on the settings, the commands and the Python API from the code.

`make docs` runs this, and a test holds the pages in `docs/` to it.
"""

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel

import fade_flower
from fade_flower import parts, strategies
from fade_flower.app.cli.main import app
from fade_flower.federation.settings.schema import FIELDS, Settings
from fade_flower.federation.settings.tasks import TaskSettings
from fade_flower.federation.strategies.choice import SHIPPED

DOCS = Path(__file__).parent.parent / "docs"
NOTICE = "<!-- Written by scripts/reference.py. Edit the code, and run `make docs`. -->"

MOST_USED = """
    dataset data-dir image-size model trainable budgets strategy epsilon threat num-clients
    clients-per-round split num-server-rounds recipe batch-size learning-rate attack-steps
    evaluate-every device seed
"""
SETTINGS = """# Settings

Give a setting with `--set KEY=VALUE`, or put it in a config, which is a TOML file with one
`key = value` on each line. The defaults come first, then the app folder's `pyproject.toml`, then
each config, and last `--set`. A later one wins. All are checked before training starts.

- A number may be written as `0.05`, `"8/255"` or `"15%"`. Paths start from where you run.
- A setting that is *per cut* takes one value for all cuts, and exceptions by name, as in
  `"0.06, conv3: 0.04"`. A radius or a step applies to the module that starts at that cut, and
  `head-decay` to the one that ends there.
- A pretrained model has [other defaults](recipes.md#pretrained-models) for some settings, and so
  has [one for text](text.md#the-recipe)."""

COMMANDS = """# Commands

Each command prints this with `--help`. A `CONFIG` is a TOML file of [settings](settings.md), or the
bare name of one in `strategies/`. A command that fails says why, and its exit status is not 0."""

API = """# Python API

The names on this page, the commands and the settings change only with an upgrade step in the
changelog, and a [run folder](run-folder.md) opens in every later release. The rest may change.
[Running](running.md#from-python) has an example of the functions, and
[the second tutorial](tutorials/method.md) has one of the classes."""

HOOKS = "prepare candidates cohort choose_steps choose_objective_options choose_weight combine"
PUBLIC_METHODS = {
    "ModularStrategy": f"{HOOKS} conclude log_round random",
    "Fade": "choose_module",
    "Objective": "loss",
    "Trainee": "__call__ predict attack ascend gradients shifted",
    "Method": "begin on_gradient end combine",
    "Logger": "start log finish",
    "Optimizer": "new_state move",
    "Attack": "perturb",
    "Ball": "start direction project",
}


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def settings_page() -> Iterator[str]:
    def section(title: str | None, keys: Iterable[str]) -> str:
        rows = (
            (f"`{key}`", f"`{json.dumps(FIELDS[key].default)}`", str(FIELDS[key].description))
            for key in keys
        )
        return f"## {title}\n\n{table(('setting', 'default', 'meaning'), rows)}"

    yield SETTINGS
    yield section("What most runs set", first := MOST_USED.split())
    topics = [each for each in Settings.__bases__[-2::-1] if issubclass(each, BaseModel)]
    for topic in sorted(topics, key=lambda topic: topic is TaskSettings):
        keys = (name.replace("_", "-") for name in topic.model_fields)
        yield section(topic.__doc__, (key for key in keys if key not in first))


def commands_page() -> Iterator[str]:
    yield COMMANDS
    yield from described("fade", typer.main.get_command(app))


def described(name: str, command: Any) -> Iterator[str]:
    if inner := getattr(command, "commands", {}):
        for word, each in inner.items():
            yield from described(f"{name} {word}", each)
        return
    usage = " ".join([name, *command.collect_usage_pieces(typer.Context(command))])
    yield f"## {name}\n\n```sh\n{usage}\n```\n\n{inspect.cleandoc(command.help)}"
    yield table(("argument", "meaning"), map(parameter_row, command.params))


def parameter_row(each: Any) -> tuple[str, str]:
    if each.param_type_name == "argument":
        return f"`{each.metavar or each.name.upper()}`", each.help
    value = "" if each.is_flag else f" {each.metavar or each.name.upper()}"
    usual = "" if each.default in (None, False) or each.is_flag else f" Default: {each.default}."
    names = ", ".join(f"`{flag}{value}`" for flag in (*each.opts, *each.secondary_opts))
    return names, each.help + usual + " It is required." * each.required


def api_page() -> Iterator[str]:
    yield API
    for module in (fade_flower, strategies, parts):
        yield f"## {module.__name__}"
        shipped = {kind.__name__ for kind in SHIPPED.values()} - {"Fade", "FedAvg"}
        for name in (name for name in module.__all__ if name not in shipped):
            yield from documented(name, getattr(module, name))
        if module is strategies:
            rows = ((f"`{n}`", f"`{k.__name__}`", first_line(k)) for n, k in SHIPPED.items())
            yield "### The shipped strategies"
            yield table(("`strategy`", "class", "what it does"), rows)


def first_line(thing: Any) -> str:
    return inspect.cleandoc(thing.__doc__).splitlines()[0]


def documented(name: str, thing: Any) -> Iterator[str]:
    yield f"### {name}"
    if inspect.isfunction(thing) or hasattr(thing, "_fields"):
        yield f"```python\n{signature(name, thing)}\n```"
    yield inspect.cleandoc(thing.__doc__)
    for method in (getattr(thing, each) for each in PUBLIC_METHODS.get(name, "").split()):
        yield f"```python\n{signature(f'{name}.{method.__name__}', method)}\n```"
        yield inspect.cleandoc(method.__doc__)


def signature(name: str, function: Any) -> str:
    """A line for each argument if it is long, and types without their modules."""
    found = inspect.signature(function)
    kept = [each for each in found.parameters.values() if each.name != "self"]
    text = re.sub(r"<function (\w+) at \w+>", r"\1", str(found.replace(parameters=kept)))
    text = name + re.sub(r"\b(\w+\.)+(?=[A-Za-z])", "", text)
    if len(text) <= 90:
        return text
    text = re.sub(r"(\(|, )(?=\**\w+:|\*,)", lambda before: f"{before[1].strip()}\n    ", text)
    return text.replace(") ->", ",\n) ->")


def pages() -> dict[Path, str]:
    made = {"settings": settings_page(), "commands": commands_page(), "api": api_page()}
    return {DOCS / f"{name}.md": "\n\n".join([*each, NOTICE]) + "\n" for name, each in made.items()}


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page)
