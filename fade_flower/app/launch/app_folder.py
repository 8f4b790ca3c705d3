"""App folders: what `flwr run` bundles. A clone is one, and `fade new` makes others."""

import re
import runpy
import shutil
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import tomli_w

import fade_flower_assets
from fade_flower.app.launch.app_files import APP_FILES, check_imports
from fade_flower.app.launch.own_imports import sources_of, with_imports
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.migrations import can_be_repeated
from fade_flower.core.files import check_unused, write_whole, writing
from fade_flower.core.options.fields import Scalar
from fade_flower.core.options.own_code import by_names
from fade_flower.core.options.sources import read_config, read_toml, with_plain_keys
from fade_flower.core.options.values import plain_name
from fade_flower.errors import FadeError, did_you_mean
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.own_names import own_settings, own_strategy
from fade_flower.federation.settings.presets import PRESETS
from fade_flower.federation.settings.schema import DEFAULTS, FIELDS, edited

if TYPE_CHECKING:
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp

Config = str | PathLike[str] | Mapping[str, object]

PYPROJECT = """\
[project]
name = "fade-app"
version = "0.1.0"
description = "Federated adversarial training with fade-flower"
license = { file = "LICENSE" }
# The app uses the environment in which fade-flower is installed. Flower would download whatever
# else is listed here, for every run. To publish the app, add fade-flower's URL.
dependencies = ["flwr>=1.42"]

[tool.flwr.app]
publisher = "fade"
fab-format-version = 1
flwr-version-target = "1.42.0"
fab-include = ["**/*.py", "LICENSE"]

[tool.flwr.app.components]
serverapp = "server_app:app"
# The app of client_app.py, by way of a package that readies Flower for a proxy and a long TMPDIR.
clientapp = "fade_flower.entry.client:app"

[tool.flwr.app.config]
"""
# Flower bundles every Python file that git would not ignore, and refuses over 10 MB of them.
GITIGNORE = """\
/runs/
/build/
/.venv/
/mlflow.db
/mlruns/
__pycache__/
node_modules/
# Environments, whatever they are called.
**/lib/python3*/
**/site-packages/
"""


def shipped_app() -> Path:
    """Return the folder of the shipped app.

    A wheel carries the root files as data. In a clone they lie beside the packages.
    """
    assets = Path(fade_flower_assets.__file__).parent
    return assets / "app" if (assets / "app").is_dir() else assets.parent


def current_app() -> Path:
    """Return the working directory if it is an app of ours, else the shipped app."""
    here = Path.cwd()
    if all((here / name).is_file() for name in ("pyproject.toml", *APP_FILES)):
        is_ours = b"fade_flower" in (here / APP_FILES[0]).read_bytes()
        return here if is_ours else shipped_app()
    return shipped_app()


def load_apps() -> tuple["ServerApp", "ClientApp"]:
    """Load the app folder's two apps, which can import from that folder as under Flower."""
    folder = current_app()
    sys.path.insert(0, str(folder))
    try:
        server, client = (runpy.run_path(str(folder / name))["app"] for name in APP_FILES)
    finally:
        # From now on last, so that a stray file cannot stand in for a library.
        sys.path.remove(str(folder))
        sys.path += [] if str(folder) in sys.path else [str(folder)]
    return server, client


def lay_out(target: Path, source: Path, **changes: Scalar) -> None:
    check_unused(target)
    check_imports(source)
    shipped = [*(shipped_app() / "strategies").rglob("*"), shipped_app() / "LICENSE"]
    _copy([f for f in shipped if f.is_file() and f.suffix != ".pyc"], shipped_app(), target)
    code = [*(source / "strategies").glob("*.py"), *(source / name for name in APP_FILES)]
    _copy(with_imports(code, source), source, target)
    config = DEFAULTS | changes
    # The folder has no manual to link to.
    words = {k: re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", str(FIELDS[k].description)) for k in config}
    entries = (f"# {words[k]}\n{tomli_w.dumps({k: v})}" for k, v in config.items())
    write_whole(target / "pyproject.toml", (PYPROJECT + "".join(entries)).encode())
    write_whole(target / ".gitignore", GITIGNORE.encode())


def pack_code(target: Path, settings: Settings) -> None:
    """Copy the user's code and this package for other machines, so that all run one version."""
    package, here = Path(__file__).parents[2], Path.cwd()
    _copy(package.rglob("*.py"), package.parent, target)
    # A device holds its own examples.
    for name in own_settings(settings.written() | {"dataset": ""}).values():
        if own := sources_of(name.partition(":")[0].partition(".")[0], here):
            neighbours = {*here.glob("*.py")} - {here / each for each in APP_FILES}
            _copy(with_imports([*own, *neighbours], here), here, target)


def _copy(files: Iterable[Path], source: Path, target: Path) -> None:
    for file in files:
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with writing(copy):
            shutil.copyfile(file, copy)


def merged(*configs: Config) -> dict[str, object]:
    """Merge the app folder's own defaults, and then each config in turn."""
    given: dict[str, object] = {}
    if current_app() == Path.cwd() and (pyproject := Path("pyproject.toml")).is_file():
        table = read_toml(pyproject)
        for name in ("tool", "flwr", "app", "config"):
            table = table.get(name, {})
        given = edited(with_plain_keys(table, pyproject))
    shipped, is_sole_setting = "", False
    for config in configs:
        if isinstance(config, Mapping):
            more = with_plain_keys(by_names(config), "the arguments")
        else:
            more = _settings_in(_find(Path(config).expanduser()))
        if "strategy" in more:
            given.pop("parent-strategy", None)
            if (name := plain_name(more["strategy"])) in PRESETS:
                shipped, is_sole_setting = name, len(more) == 1 and not isinstance(config, Mapping)
        given |= more
    if shipped and not given.get("parent-strategy") and (own := own_strategy(given)):
        from fade_flower.federation.strategies.choice import (
            parent_beside,  # It imports torch and Flower.
        )

        if parent := parent_beside(own, shipped, is_sole_setting=is_sole_setting):
            given["parent-strategy"] = parent
    return given


def _settings_in(file: Path) -> dict[str, object]:
    """Read a config.

    A run's own config is read as the run's settings are, so that it repeats that run.
    """
    given = read_config(file)
    if file.name == "config.toml" and can_be_repeated(given):
        with suppress(FadeError):  # It need not lie in a run folder.
            return RunFolder(file.parent).migrated(given)
    return given


def named_configs() -> dict[str, Path]:
    folders = (app / "strategies" for app in (shipped_app(), current_app()))
    return {path.stem: path for folder in folders for path in folder.glob("*.toml")}


def _find(config: Path) -> Path:
    """Find a config, which is a file or the bare name of one in `strategies/`."""
    if config.is_file():
        return config
    if str(config).lower() in (named := named_configs()):
        return named[str(config).lower()]
    if "=" in str(config):
        raise FadeError(f"{config} is not a file. Did you mean --set {config}?")
    hint = did_you_mean(config.stem, named) or f" The names are: {', '.join(sorted(named))}."
    raise FadeError(f"{config} is neither a file nor a config's name.{hint}")
