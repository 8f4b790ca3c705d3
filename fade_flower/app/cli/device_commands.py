"""The commands that run on a device: `fade join` and `fade doctor`."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fade_flower.app.cli.options import AsJson, Pairs
from fade_flower.app.launch.app_folder import merged
from fade_flower.core.footprint import MIMALLOC
from fade_flower.core.options import values
from fade_flower.core.options.sources import read_pairs
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.fleet.folders import DeviceFolder, checked_budget, limit_for

DataDir = Annotated[Path | None, Option(help="The device's data. Default: as in device.toml.")]
StateDir = Annotated[Path | None, Option(help="Where it may write. Default: as in device.toml.")]
Budget = Annotated[
    str | None, Option(help="For training alone: a size, or auto. Default: as in device.toml.")
]
CacheSize = Annotated[
    str | None, Option(help="Disk for weights and jobs: a size, or 0. Default: as in device.toml.")
]
DailyWrites = Annotated[
    str | None,
    Option(help="The most written in 24 hours: a size, or unlimited. Default: as in device.toml."),
]
Limit = Annotated[
    str | None,
    Option(help="For all its processes together: a size, or auto. Default: as in device.toml."),
]


def join(
    directory: Annotated[Path, Argument(metavar="DIR", help="This device's folder.")],
    data_dir: DataDir = None,
    state_dir: StateDir = None,
    memory_limit: Limit = None,
    memory_budget: Budget = None,
    cache_size: CacheSize = None,
    daily_writes: DailyWrites = None,
) -> None:
    """On a device: take part in the server's runs, until stopped."""
    from fade_flower.app.cli import joining

    sizes = memory_limit, memory_budget, cache_size, daily_writes
    joining.join(lambda: _device(directory, data_dir, state_dir, *sizes))


def doctor(
    directory: Annotated[
        Path | None, Argument(metavar="[DIR]", help="A device's folder, to check that too.")
    ] = None,
    data_dir: DataDir = None,
    state_dir: StateDir = None,
    memory_limit: Limit = None,
    memory_budget: Budget = None,
    configs: Annotated[
        list[str] | None, Option("--config", help="The run whose step is timed.")
    ] = None,
    pairs: Pairs = None,
    profile: Annotated[
        Path | None, Option(metavar="FILE", help="Write this machine's speed and power to it.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check that this machine can train and, given a device's folder, reach its server."""
    from fade_flower.app.cli.doctor import Doctor

    if profile and profile.exists():
        raise FadeError(f"--profile: {profile} exists, and is never overwritten.")
    given = merged(*(configs or ()), read_pairs(pairs or ()))
    sizes = memory_limit, memory_budget
    device = _device(directory, data_dir, state_dir, *sizes) if directory else None
    limit, budget = _size("limit", memory_limit), _size("budget", memory_budget)
    limit, budget = (device.memory_limit, device.memory_budget) if device else (limit, budget)
    os.environ.update(MIMALLOC | os.environ)  # As for a job. Torch's allocator reads it at import.
    images = device.data if device else data_dir
    settings = Settings.read(({"dataset": "folder"} if images else {}) | given)
    findings = []
    checks = Doctor(settings, device, images, budget, limit_for(limit, budget), profile)
    for finding in checks.findings():
        findings.append(finding)
        if not as_json:
            verdict = "warning" if finding.warns else "ok" if finding.ok else "FAILED"
            print(f"{verdict:9}{finding.check:13}{finding.text}", flush=True)
    if as_json:
        print(json.dumps(list(map(asdict, findings)), indent=2))
    if failed := [finding.check for finding in findings if not finding.ok]:
        raise FadeError(f"These checks failed: {', '.join(failed)}.")


def _size(name: str, text: str | None) -> str:
    try:
        return checked_budget(text or values.AUTO)
    except ValueError as error:
        raise FadeError(f"--memory-{name}: {error}.") from None


def _device(
    directory: Path,
    data_dir: Path | None,
    state_dir: Path | None,
    memory_limit: str | None,
    memory_budget: str | None,
    cache_size: str | None = None,
    daily_writes: str | None = None,
) -> DeviceFolder:
    places = {"data-dir": data_dir, "state-dir": state_dir}
    changes = {key: values.path(path) for key, path in places.items() if path}
    sizes = {"memory-limit": memory_limit, "memory-budget": memory_budget}
    sizes |= {"cache-size": cache_size, "daily-writes": daily_writes}
    return DeviceFolder.read(directory, changes | {k: size for k, size in sizes.items() if size})
