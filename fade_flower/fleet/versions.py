"""What is installed on a device, which no bundle can change, and whether that is enough."""

import hashlib
import platform
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

LEVEL = 1
"""Raise it when a bundle or a published model needs a newer `fade join` or `fade predict`."""
PYTHON = "python"
# A test holds these to docker/device.txt.
NEEDED = """python>=3.11 flwr>=1.42,<1.43 torch>=2.7 numpy>=1.26 cryptography>=42 httpx>=0.28
packaging>=24 pydantic>=2.10.6 safetensors>=0.6 filelock>=3.15 nvidia-ml-py>=12.535 pillow>=11.3
psutil>=5.9 tomli-w>=1.0 typer>=0.18 click>=8.2,<8.5 rich>=14"""
REQUIREMENTS = [Requirement(each) for each in NEEDED.split()]


@cache
def installed(name: str) -> str:
    """Return a package's version as this process first saw it, or "" if it is not installed."""
    try:
        return platform.python_version() if name == PYTHON else metadata.version(name) or ""
    except metadata.PackageNotFoundError:
        return ""


@cache
def own_version() -> str:
    """Return this package's version with a hash of its code, which tells two commits apart."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    code = hashlib.sha256(b"".join(hashlib.sha256(each.read_bytes()).digest() for each in files))
    return f"{installed('fade-flower') or '0'}+{code.hexdigest()[:7]}"


def unmet(versions: Mapping[str, str]) -> Iterator[str]:
    """Yield a few words on each requirement that these versions are known not to meet."""
    for each in (each for each in REQUIREMENTS if each.name in versions):
        try:
            # NVIDIA's builds of torch are pre-releases, such as 2.7.0a0.
            is_met = Version(versions[each.name]).base_version in each.specifier
        except InvalidVersion:
            is_met = False
        if not is_met:
            yield f"{each.name}{each.specifier} (it has {versions[each.name] or 'none'})"
