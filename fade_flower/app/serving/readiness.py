"""A device's answer to whether it has all the software that a run needs."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from fade_flower.app.serving.host import RunHost
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.architecture import Architecture, blanks_of
from fade_flower.core.options.own_code import import_own
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.own_names import RUN_IN_JOBS, own_settings
from fade_flower.federation.wire.messages import Header
from fade_flower.fleet.device.imports import without_extras

# The name under which docker/install.sh adds each.
EXTRAS = {
    "timm": "timm",
    "torchvision": "torchvision",
    "transformers": "transformers",
    "tokenizers": "transformers",
    "tenseal": "encryption",
    "pyautoattack": "autoattack",
}
PIP = "/opt/fade/bin/pip"


Package = Literal["timm", "torchvision", "transformers", "tokenizers", "tenseal", "pyautoattack"]


class ReadyRequest(Header):
    """Asks a device, in a second query, if it has the software for this run."""

    settings: Settings
    spec: DataSpec
    blueprint: str
    layers: str
    """A digest of the tensors that the model must have."""
    packages: dict[Package, str]
    """The optional ones that jobs will import, and what for."""
    versions: dict[str, str]
    """The server's, of the libraries that make the model."""


def software_digest() -> str:
    """Return a digest of the installed packages and their versions."""
    names = {each.name for folder in sys.path for each in Path(folder).glob("*.dist-info")}
    return hashlib.sha256(" ".join(sorted(names)).encode()).hexdigest()


def layers_digest(architecture: Architecture) -> str:
    """Return a digest of the names and shapes of the model's tensors."""
    shapes = [(name, *blank.shape) for name, blank in blanks_of(architecture.layers).items()]
    return hashlib.sha256(repr(sorted(shapes)).encode()).hexdigest()


def check_ready(host: RunHost, request: ReadyRequest) -> None:
    """Import all that the run's jobs would, and make the model. Raise FadeError with a remedy."""
    settings = request.settings
    host.approved.check(settings)
    for package, purpose in request.packages.items():
        with _naming_what_lacks(purpose), without_extras(settings.model):
            _import(package)
    theirs = request.versions.get("tokenizers")  # Its version 1 has another interface than 0.
    if theirs and (own := version("tokenizers")).partition(".")[0] != theirs.partition(".")[0]:
        raise FadeError(f"it has tokenizers {own}. {_upgrade(request, 'tokenizers')}")
    for key, name in own_settings(settings.written()).items():
        if key in RUN_IN_JOBS:
            with _naming_what_lacks(f"{key} = {name}"):
                import_own(key, name, "function or class")
    with _naming_what_lacks(f"model = {settings.model}"):
        try:
            architecture = host.architecture(settings, request.spec, request.blueprint)
        except FadeError as error:
            raise _cannot_make(request, str(error).partition(". ")[0]) from None
    if layers_digest(architecture) != request.layers:
        raise _cannot_make(request, "its tensors have other names or shapes there")


def _import(package: str) -> None:
    try:
        import_module(package)
    except ModuleNotFoundError:
        raise
    except Exception as error:  # As of a torchvision that was built for another torch.
        raise FadeError(
            f"it cannot import its {package} ({type(error).__name__}). "
            f"Remove that with {PIP}. {_remedy(package)}"
        ) from None


@contextmanager
def _naming_what_lacks(purpose: str) -> Iterator[None]:
    """Give the remedy in place of any error that goes back to a missing module."""
    try:
        yield
    except (FadeError, ModuleNotFoundError) as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, ModuleNotFoundError):
            cause = cause.__context__
        if not (isinstance(cause, ModuleNotFoundError) and cause.name):
            raise
        raise FadeError(f"it lacks {cause.name}, for {purpose}. {_remedy(cause.name)}") from None


def _remedy(module: str) -> str:
    if extra := EXTRAS.get(module):
        return (
            f"On the device, run `sudo sh docker/install.sh device {extra}`, or build its "
            f"container with EXTRAS={extra}. Then restart it."
        )
    return f"Install its package with the device's {PIP}, or add it to its image. Then restart it."


def _upgrade(request: ReadyRequest, package: str) -> str:
    pin = f"{package}=={request.versions[package]}"
    return f"On the device, run `sudo {PIP} install {pin}`, as the server has. Then restart it."


def _cannot_make(request: ReadyRequest, reason: str) -> FadeError:
    torch = request.versions.get("torch")  # pip cannot replace that alone, nor torchvision.
    remedy = f"Install the server's versions of torch ({torch}) and of what the model imports."
    for package in request.versions.keys() & {"timm", "transformers"}:
        remedy = _upgrade(request, package)
    return FadeError(f"it cannot make the server's model. {remedy} The cause: {reason}.")
