import json
import re
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch.nn.functional as F
from helpers import FADE, write_tree

from fade_flower.app.cli import doctor, trial
from fade_flower.app.launch.guard import free_port
from fade_flower.fleet import kit

QUICK = "--set", "attack-steps=1", "--set", "device=cpu", "--set", "strategy=fade"


def failures(fade, *words):
    status, printed = fade("doctor", *QUICK, *words, "--json")
    failed = {each["check"]: each["text"] for each in json.loads(printed) if not each["ok"]}
    assert status == (f"Error: These checks failed: {', '.join(failed)}." if failed else 0)
    return failed


@pytest.mark.slow
def test_a_sound_machine_passes_and_each_module_is_timed(family):
    """It has a process of its own, since earlier tests have left gaps in this one's heap."""
    printed, status = family.run(*FADE, "doctor", *QUICK, "--memory-budget", "5MiB")
    assert status == 0
    assert [line.split()[:2] for line in printed.splitlines()] == [
        ["ok", check]
        for check in ("python", "flwr", "torch", "convolution", "memory", "allocator", "step")
    ]
    assert re.search(r"runtime takes about \d{3}[\d.]*MiB, and the budget is 5MiB", printed)
    assert re.search(r": conv1\S+ [\d.]+ s, \S+fc2 [\d.]+ s$", printed)


def test_each_fault_of_a_device_is_named_with_its_remedy(fade):
    kit.create(Path("f").resolve(), ["localhost"], free_port(), devices=1)
    Path("f/device-0/device.key").chmod(0o644)
    write_tree("f/device-0/data")
    Path("f/device-0/state").touch()
    failed = failures(fade, "f/device-0", "--memory-budget", "900TB")
    assert list(failed) == ["memory", "state", "keys", "server"]
    assert "Lower memory-limit or memory-budget" in failed["memory"]
    assert "chmod 600" in failed["keys"]
    assert "nothing answers at localhost" in failed["server"]


@pytest.mark.slow
def test_a_limit_that_the_runtime_fills(fade):
    assert "300MiB leaves nothing" in failures(fade, "--memory-limit", "300MiB")["memory"]


@pytest.mark.slow
def test_memory_that_never_goes_back_is_a_warning(fade, monkeypatch):
    monkeypatch.setattr(trial, "own_bytes", partial(next, count(step=trial.TRIED_BYTES)))
    assert re.search("warning +allocator +freed memory does not go", fade("doctor", *QUICK)[1])


@pytest.mark.slow
def test_a_budget_that_holds_no_module(fade):
    assert "The least budget that works is" in failures(fade, "--memory-budget", "1MiB")["step"]


def test_versions_are_held_to_the_projects(fade, monkeypatch):
    monkeypatch.setattr(doctor, "version", {"flwr": "1.30.0", "torch": "2.8.0a0+nv25.06"}.get)
    failed = failures(fade)
    assert list(failed) == ["flwr"]
    assert failed["flwr"].startswith("1.30.0 does not meet")


def no_kernel(outputs):
    raise RuntimeError("CUDA error: no kernel image is available")


@pytest.mark.parametrize(
    ("spoil", "said"), [(no_kernel, "no kernel image"), (lambda outputs: outputs * 0, "100% off")]
)
def test_a_broken_convolution_is_found(fade, monkeypatch, spoil, said):
    conv2d = F.conv2d

    def broken(inputs, *rest, **options):
        outputs = conv2d(inputs, *rest, **options)
        return spoil(outputs) if outputs.element_size() == 4 and not inputs.is_meta else outputs

    monkeypatch.setattr(F, "conv2d", broken)
    assert said in failures(fade)["convolution"]


def test_a_jetson_without_its_gpu_fails(fade, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(doctor, "JETSON_MARK", Path())
    assert "torch sees no GPU" in failures(fade, "--set", "device=auto")["convolution"]
