"""App folders: what `flwr run` bundles. A clone is one, and `fade new` makes others."""

import runpy
import shutil
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import tomli_w

import fade_flower_assets
from fade_flower.errors import FadeError, did_you_mean
from fade_flower.files import check_unused
from fade_flower.settings import Settings
from fade_flower.settings.schema import DEFAULTS, FIELDS, edited
from fade_flower.settings.sources import read_config, read_toml, with_plain_keys

if TYPE_CHECKING:
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp

Config = str | PathLike[str] | Mapping[str, object]

APP_FILES = ("server_app.py", "client_app.py")

PYPROJECT = """\
[project]
name = "fade-app"
version = "0.1.0"
description = "Federated adversarial training with fade-flower"
license = "Apache-2.0"
# Empty on purpose: Flower would download whatever is listed here, for every run.
# The app uses the environment in which fade-flower is installed.
dependencies = []

[tool.flwr.app]
publisher = "fade"
fab-include = ["**/*.py"]

[tool.flwr.app.components]
serverapp = "server_app:app"
clientapp = "client_app:app"

[tool.flwr.app.config]
"""


def shipped_app() -> Path:
    """A wheel carries the root files as data. In a clone they lie beside the packages."""
    assets = Path(fade_flower_assets.__file__).parent
    return assets / "app" if (assets / "app").is_dir() else assets.parent


def current_app() -> Path:
    """The working directory if it is an app of ours, else the shipped app."""
    here = Path.cwd()
    if all((here / name).is_file() for name in ("pyproject.toml", *APP_FILES)):
        is_ours = b"fade_flower" in (here / APP_FILES[0]).read_bytes()
        return here if is_ours else shipped_app()
    return shipped_app()


def load_apps() -> tuple["ServerApp", "ClientApp"]:
    server, client = (runpy.run_path(str(current_app() / name))["app"] for name in APP_FILES)
    return server, client


def lay_out(target: Path, source: Path) -> None:
    check_unused(target)
    junk = shutil.ignore_patterns("__pycache__")
    shutil.copytree(shipped_app() / "strategies", target / "strategies", ignore=junk)
    for own in (source / "strategies").glob("*.py"):
        shutil.copyfile(own, target / "strategies" / own.name)
    for name in APP_FILES:
        shutil.copyfile(source / name, target / name)
    entries = (f"# {FIELDS[k].description}\n{tomli_w.dumps({k: v})}" for k, v in DEFAULTS.items())
    (target / "pyproject.toml").write_text(PYPROJECT + "".join(entries), encoding="utf-8")
    (target / ".gitignore").write_text("/runs/\n__pycache__/\n")


def pack_code(target: Path, settings: Settings) -> None:
    """For other machines: this package, so that all run one version, and the user's own code."""
    here, sources = Path.cwd(), [Path(__file__).parent.parent]
    for name in (settings.model, settings.strategy):
        top = name.partition(":")[0].partition(".")[0]
        if ":" in name and ((here / top).is_dir() or (here / f"{top}.py").is_file()):
            sources.append(here / top)
            for file in {*here.glob("*.py")} - {here / each for each in APP_FILES}:
                shutil.copyfile(file, target / file.name)
    for folder in sources:
        for file in folder.rglob("*.py"):
            copy = target / file.relative_to(folder.parent)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def merged(*configs: Config) -> dict[str, object]:
    """The app folder's own defaults, then each config in turn."""
    given: dict[str, object] = {}
    if current_app() == Path.cwd() and (pyproject := Path("pyproject.toml")).is_file():
        table = read_toml(pyproject)
        for name in ("tool", "flwr", "app", "config"):
            table = table.get(name, {})
        given = edited(with_plain_keys(table, pyproject))
    for config in configs:
        if isinstance(config, Mapping):
            given |= with_plain_keys(config, "the arguments")
        else:
            given |= read_config(_find(Path(config).expanduser()))
    return given


def _find(config: Path) -> Path:
    """A file, or the bare name of one in `strategies/`."""
    if config.is_file():
        return config
    folders = (app / "strategies" for app in (shipped_app(), current_app()))
    named = {path.stem: path for folder in folders for path in folder.glob("*.toml")}
    if str(config).lower() in named:
        return named[str(config).lower()]
    if "=" in str(config):
        raise FadeError(f"{config} is not a file. Did you mean --set {config}?")
    hint = did_you_mean(config.stem, named) or f" The names are: {', '.join(sorted(named))}."
    raise FadeError(f"{config} is neither a file nor a config's name.{hint}")
