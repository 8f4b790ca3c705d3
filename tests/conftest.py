import runpy
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from family import Family
from helpers import ROOT, train
from hypothesis import settings
from pretend_gpu import pretend_gpu

from fade_flower import FadeError
from fade_flower.app.cli.main import main
from fade_flower.app.launch.guard import free_port
from fade_flower.app.launch.runtimes import STAY_LOCAL, private_environment
from fade_flower.core import memory
from fade_flower.core.hardware import threads_limited_to
from fade_flower.core.training.job import Job
from fade_flower.core.training.local import Trainer
from fade_flower.federation.progress import logger
from fade_flower.federation.task import Task
from fade_flower.methods.energy import sensors

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "xdist_group: pytest-xdist's, which may not be installed")


class ModuleWithoutExtras(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if not isinstance(cause, ModuleNotFoundError) or cause.name.startswith("fade_flower"):
                raise
            pytest.skip(f"{self.path.name} needs {cause.name}", allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    """A GPU's machine may lack what other tests import. Anywhere else, that is an error."""
    if parent.config.option.markexpr == "gpu":
        return ModuleWithoutExtras.from_parent(parent, path=module_path)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """There, a test of an extra that is not installed says nothing of the GPU."""
    try:
        return (yield)
    except FadeError as error:
        if item.config.option.markexpr != "gpu" or "needs an extra" not in str(error):
            raise
        pytest.skip(f"{item.name}: {error}")


def pytest_itemcollected(item):
    if "learnt_run" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    has_nginx = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if item.get_closest_marker("deployment") and not has_nginx:
        pytest.skip("needs nginx")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _quick_allocator(monkeypatch):
    """A test that acts as a device spares the page faults. Memory is measured in new processes."""
    memory.keep_freed_memory()  # The test before may have left this process set up as a device's.
    monkeypatch.setattr(memory, "_tune_malloc", lambda **options: None)
    monkeypatch.setattr(memory, "trim_heap", lambda: None)


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    """Each test works in a folder of its own, and forgets the models imported from there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    memory.keep_freed_memory()  # The test may have left this process marked as a device's.
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def _seeded():
    """A test draws the same numbers, whichever tests its worker ran before."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_sensor(monkeypatch):
    """Whatever this machine has, so that equal runs have equal summaries."""
    monkeypatch.setattr(sensors, "sensor_for", lambda device: None)


@pytest.fixture(autouse=True)
def _own_handlers(monkeypatch):
    """`fade join` logs to the standard output of the test that called it."""
    monkeypatch.setattr(logger, "handlers", list(logger.handlers))


@pytest.fixture
def log(caplog, monkeypatch):
    """The package's log, which does not reach the root logger."""
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level("INFO", logger.name)
    return caplog


@pytest.fixture
def bad_link():
    return runpy.run_path(str(ROOT / "benchmarks/support/bad_link.py"))["bad_link"]


@pytest.fixture
def fade(monkeypatch, capsys):
    """Run the command. Returns its exit status, or its error, and what it printed."""

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["fade", *map(str, words)])
        monkeypatch.setattr("signal.signal", lambda *arguments: None)
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, capsys.readouterr().out

    return call


@pytest.fixture
def family():
    # In a shell's background job Ctrl-C is ignored, and children would inherit that.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    started = Family()
    yield started
    started.kill()
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture
def private_flower(family):
    """The family's `flwr run` has a home and ports of its own, and calls nobody. Gives the home.

    That is not among pytest's folders, whose paths can be too long for Ray's sockets.
    """
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        family.environment |= private_environment(Path(home)) | STAY_LOCAL
        for name in ("FLWR_LOCAL_SUPERLINK_HTTP_API_PORT", "FLWR_LOCAL_CONTROL_API_PORT"):
            family.environment[name] = str(free_port())
        yield Path(home)
        family.kill()


@pytest.fixture
def two_workers():
    """A node trains two clients at once, however few threads the tests are given."""
    with threads_limited_to(2):
        yield


@pytest.fixture
def pretend():
    """`device = "cuda"` is a pretend GPU, which must have had nothing to refuse."""
    with pretend_gpu() as gpu:
        yield gpu
    assert not gpu.refusals


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    if request.param == "pretend":
        request.getfixturevalue("pretend")


@pytest.fixture
def float64():
    """In float32, rounding flips the sign of some gradients, and two equal runs drift apart."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="session")
def learnt_run(tmp_path_factory):
    """A run that has trained long enough to tell a working attack from a broken one."""
    changes = {"num-server-rounds": 10, "local-steps": 5, "batch-size": 32, "attack-steps": 1}
    changes |= {"split": "iid", "epsilon": 0.05, "test-samples": 500, "learning-rate": 0.05}
    return train(tmp_path_factory.mktemp("learnt"), changes)


class Call(NamedTuple):
    job: Job
    steps: int
    samples: int
    start: dict


@pytest.fixture
def script(monkeypatch):
    """`script(rule)` gives the task a trainer whose local update is `rule(call, name, tensor)`.

    It returns the calls by round and client, which fill in as a run goes.
    """

    def install(rule, loss=lambda job: 0.0):
        calls = {}

        class Scripted(Trainer):
            def fit(self, job, shard, tensors, steps, stop):
                parts = job.trained_parts(self.architecture)
                start = {name: tensors[name].clone() for part in parts for name in part.blanks}
                calls[job.server_round, job.client] = call = Call(job, steps, len(shard), start)
                return {
                    name: rule(call, name, tensor) if tensor.is_floating_point() else tensor
                    for name, tensor in start.items()
                }, loss(job)

        monkeypatch.setattr(Task, "trainer", lambda task: Scripted)
        return calls

    return install
