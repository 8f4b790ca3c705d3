"""`fade doctor`: can this machine train, and can it reach its server?

A check returns what it found, or raises FadeError with the remedy. Each imports what it needs, so
that a broken torch fails the checks of torch and no others.
"""

import mmap
import platform
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import Requirement

from fade_flower.app.data.readers import reader_for
from fade_flower.core.files import writing
from fade_flower.core.options.budgets import size_text
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.fleet import certificates
from fade_flower.fleet.folders import DeviceFolder

if TYPE_CHECKING:
    from fade_flower.app.cli.trial import Step
    from fade_flower.core.data.samples import DataSpec

LEAST_PYTHON = (3, 11)
JETSON_MARK = Path("/etc/nv_tegra_release")
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
# `fade join` itself, and what a job does not share with the process that it is forked from.
BESIDE_A_JOB = 64 * 2**20
USE_AN_IMAGE = "On a Jetson, use the image for its JetPack (docs/installing-devices.md)"


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    text: str
    warns: bool = False


class Lacking(Exception):
    """A check raises this if something works, but could be safer."""


@dataclass
class Doctor:
    settings: Settings
    """These describe the run whose step is timed."""
    device: DeviceFolder | None
    data_dir: Path | None
    memory_budget: str
    limit: int = 0
    """This limit covers all of the device's processes. 0 stands for none."""
    profile_file: Path | None = None
    spec: "DataSpec | None" = None
    fixed_bytes: int = 0

    def findings(self) -> Iterator[Finding]:
        checks: dict[str, Callable[[], str]] = {
            "python": self.python,
            "flwr": lambda: self.package("flwr"),
            "torch": lambda: self.package("torch"),
            "convolution": self.convolution,
            "memory": self.memory,
            "allocator": self.allocator,
        }
        checks |= {"data": self.data} if self.data_dir else {}
        checks |= {"step": self.step}
        checks |= {"profile": self.profile} if self.profile_file else {}
        if self.device:
            checks |= {"state": self.state, "keys": self.keys, "code": self.code}
            checks |= {"server": self.server}
        for name, check in checks.items():
            try:
                yield Finding(name, True, check())
            except Lacking as lack:
                yield Finding(name, True, str(lack), warns=True)
            except FadeError as error:
                yield Finding(name, False, str(error))
            except OSError as error:
                remedy = "Check the path, and that this user may use it."
                yield Finding(name, False, f"{error.strerror}: {error.filename}. {remedy}")
            except Exception as error:  # A broken installation fails in any way.
                reason = f"{type(error).__name__}: {error}".splitlines()[0]
                yield Finding(name, False, f"{reason}. Mend the failures above. {USE_AN_IMAGE}.")

    def python(self) -> str:
        if sys.version_info < LEAST_PYTHON:
            raise FadeError(f"{platform.python_version()} is too old for Flower. {USE_AN_IMAGE}.")
        return f"{platform.python_version()} on {platform.machine()}"

    def package(self, name: str) -> str:
        needs = map(Requirement, requires("fade-flower") or ())
        wanted = next(need.specifier for need in needs if need.name == name)
        remedy = f"Run: pip install '{name}{wanted}'. {USE_AN_IMAGE}."
        try:
            found = version(name)
        except PackageNotFoundError:
            raise FadeError(f"not installed. {remedy}") from None
        if not wanted.contains(found, prereleases=True):
            raise FadeError(f"{found} does not meet {wanted}. {remedy}")
        return found

    def convolution(self) -> str:
        from fade_flower.app.cli.trial import convolution_error
        from fade_flower.core.hardware import describe, pick_device
        from fade_flower.core.runtime_cost import measure_fixed_cost

        device = pick_device(self.settings.device)
        if device.type == "cpu" and self.settings.device == "auto" and JETSON_MARK.exists():
            raise FadeError(
                f"this is a Jetson, but torch sees no GPU. {USE_AN_IMAGE}, with the nvidia "
                "runtime and a user in the groups video and render."
            )
        remedy = f"This torch was not built for it. {USE_AN_IMAGE}."
        try:
            self.fixed_bytes = measure_fixed_cost(device)  # Before anything else loads kernels.
            error = convolution_error(device)
        except RuntimeError as failure:
            reason = str(failure).strip().splitlines()[0]
            raise FadeError(f"it fails on {describe(device)}: {reason}. {remedy}") from None
        if not error < 0.01:
            raise FadeError(f"its results on {describe(device)} are {error:.0%} off. {remedy}")
        note = "" if device.type == "cuda" else ". No GPU is used"
        return f"forward and backward agree with float64, on {describe(device)}{note}"

    def memory(self) -> str:
        from fade_flower.core.hardware import pick_device
        from fade_flower.core.memory import free_bytes

        free, budget = free_bytes(pick_device(self.settings.device)), self._budget()
        found = f"the runtime takes about {size_text(self._runtime_bytes)}"
        found += f" of a memory-limit of {size_text(self.limit)}" if self.limit else ""
        found += f", and the budget is {size_text(budget)}"
        if budget > free:
            raise FadeError(
                f"{found}, but only {size_text(free)} are free. Lower memory-limit or "
                "memory-budget, or end other programs, such as the desktop."
            )
        return found

    def allocator(self) -> str:
        if platform.libc_ver()[0] != "glibc":
            raise Lacking("a job keeps to its budget only on Linux with glibc.")
        from fade_flower.app.cli.trial import try_freeing

        freeing, pages = try_freeing(), f"Pages have {mmap.PAGESIZE // 1024} KiB"
        if not freeing.goes_back:
            raise Lacking(
                "freed memory does not go back to the system, so a job may pass its budget. If "
                f"LD_PRELOAD names another allocator, take that out. {pages}"
            )
        has_huge = HUGE_PAGES.exists() and "[never]" not in HUGE_PAGES.read_text()
        kept = "is kept within the budget" if freeing.is_reused else "is not kept, which is slower"
        return f"freed memory {kept}. {pages}, {'with' if has_huge else 'without'} huge pages"

    def data(self) -> str:
        task = self.settings.task
        dataset, notes = reader_for(self.settings.modality).alone(str(self.data_dir), self.settings)
        self.spec = spec = dataset.spec
        found = f"{len(dataset.train):,} training {task.noun} of {task.shape_in_words(spec.shape)}"
        return ". ".join([f"{found} in {len(spec.classes)} classes", *notes])

    def step(self) -> str:
        # The first also pays for loading kernels.
        each = (f"{step.module} {min(step.timed(), step.timed()):.2f} s" for step in self._steps)
        return f"{self._work()}: {', '.join(each)}"

    def profile(self) -> str:
        from fade_flower.app.cli.profiling import profile_text
        from fade_flower.core.hardware import pick_device

        assert self.profile_file
        device = pick_device(self.settings.device)
        text = profile_text(self._steps, device, self._budget(), self._work())
        with writing(self.profile_file), self.profile_file.open("x", encoding="utf-8") as file:
            file.write(text)
        return f"wrote {self.profile_file}, for the setting fleet-file. Read its comments"

    @cached_property
    def _steps(self) -> list["Step"]:
        from fade_flower.app.cli.trial import trial_steps
        from fade_flower.app.data.published import published_spec

        dataset = "cifar10" if self.settings.has_own_images else self.settings.dataset
        spec = self.spec or reader_for(self.settings.modality).fitted(
            published_spec(dataset), self.settings
        )
        return trial_steps(self.settings, spec, self._budget())

    def _work(self) -> str:
        settings = self.settings
        attack = settings.attack if ":" in settings.attack else settings.attack.upper()
        return f"{settings.model}, batch {settings.batch_size}, {attack}-{settings.attack_steps}"

    def state(self) -> str:
        assert self.device
        self.device.state.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.device.state).close()
        return f"{self.device.state} can be written"

    def keys(self) -> str:
        assert self.device
        key, now = self.device.key, datetime.now(UTC)
        certificates.read_key(key, ssh=True)
        if key.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            raise FadeError(f"others can read this device's key. Run: chmod 600 {key}")
        authority = certificates.read_certificate(self.device.authority)
        first, last = authority.not_valid_before_utc, authority.not_valid_after_utc
        if not first <= now <= last:
            raise FadeError(
                f"ca.crt holds from {first:%Y-%m-%d} to {last:%Y-%m-%d}, and this device's date is "
                f"{now:%Y-%m-%d}. Set the clock or, if it is right, make a new fleet."
            )
        return f"the key is private, and the authority's certificate holds until {last:%Y-%m-%d}"

    def code(self) -> str:
        device = self.device
        assert device
        device.check_protections()
        found = f"it runs only approved code. Signers: {len(device.signers)}, pinned hashes: "
        found += str(len(device.bundles))
        if not device.certificate.exists():
            raise Lacking(
                f"{found}. But without device.crt, it can neither encrypt, nor be in a group with "
                "a least-group. Revoke it, and add it again where the fleet's authority is."
            )
        floor = f". Updates leave only in sums of {device.least_group} or more"
        return found + floor * bool(device.least_group)

    def server(self) -> str:
        from fade_flower.fleet.device.reaching import check_registered

        assert self.device
        check_registered(self.device)
        return f"{self.device.address} has a valid certificate, and knows this device's key"

    @property
    def _runtime_bytes(self) -> int:
        return self.fixed_bytes + BESIDE_A_JOB

    def _budget(self) -> int:
        from fade_flower.core.hardware import pick_device
        from fade_flower.core.runtime_cost import job_budget

        device, text = pick_device(self.settings.device), self.memory_budget
        return job_budget(text, self.limit, self._runtime_bytes, device) or 0
