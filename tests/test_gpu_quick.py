"""The quick checks of a GPU: their runner, their pack of wheels, and what they do without."""

import io
import os
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil
import pytest
import torch
from helpers import CPU, ROOT


@pytest.fixture
def load(monkeypatch):
    for folder in ("scripts", "benchmarks"):
        monkeypatch.syspath_prepend(ROOT / folder)
    return import_module


@pytest.fixture
def quick(load):
    return load("gpu_quick")


@pytest.fixture
def report(quick, tmp_path):
    return quick.Report(io.StringIO(), tmp_path / "Ann Lee")


def wheel(path, size=1):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{path.name.split('-')[0]}.py", "#" * size)


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        ("print('passed')", "passed"),
        ("print('No reason.', 'skipped', sep='\\n')", "skipped"),
        ("pass", "FAILED: exit status 0"),
        ("print('passed'); raise SystemExit(3)", "FAILED: exit status 3"),
    ],
)
def test_a_check_passes_only_if_it_says_so_and_ends_well(quick, report, tmp_path, code, verdict):
    assert quick.run([sys.executable, "-c", code], 60, tmp_path, report) == verdict


@pytest.mark.slow
def test_a_check_that_hangs_is_ended_with_its_children_and_its_output_kept(quick, report, tmp_path):
    verdict = quick.run(["sh", "-c", "sleep 600 & echo $!; wait"], 1, tmp_path, report)
    assert verdict.startswith("FAILED: not done in 1 s")
    with suppress(psutil.NoSuchProcess):
        child, deadline = psutil.Process(int(report.file.getvalue())), time.monotonic() + 10
        while child.status() != psutil.STATUS_ZOMBIE:  # A killed process takes a moment to end.
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_check_gets_its_share_and_what_is_left_over_but_no_later_ones(quick, report, monkeypatch):
    now, limits = [0], []

    def run(name, seconds):
        limits.append(seconds)
        now[0] += {"a": 5, "b": seconds, "c": 1}[name]
        return "FAILED" if name == "b" else "passed"

    monkeypatch.setattr(quick, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    checks = [quick.Check("a", 1), quick.Check("b", 2), quick.Check("c", 3)]
    assert quick.run_all(checks, 60, run, report) == {"a": "passed", "b": "FAILED", "c": "passed"}
    assert limits == [10, 25, 30]


def test_after_an_interruption_the_file_says_what_was_not_checked(quick, report):
    def run(name, seconds):
        if name == "b":
            raise KeyboardInterrupt
        return "passed"

    with pytest.raises(KeyboardInterrupt):
        quick.run_all([quick.Check(name, 1) for name in "abc"], 60, run, report)
    lines = [" ".join(line.split()) for line in report.file.getvalue().splitlines()]
    assert lines[-3:] == ["a passed", "b FAILED: interrupted", "c skipped: not reached"]


def test_the_report_names_none_of_the_users_folders(report, tmp_path):
    report(f'File "{tmp_path}/Ann Lee/site/flwr/app.py", line 3; {ROOT}/tests/helpers.py')
    report("/data/ann/x.py, ../../home/ann/y.py, 8/255 and planned / measured")
    assert report.file.getvalue().splitlines() == [
        'File ".../site/flwr/app.py", line 3; .../tests/helpers.py',
        ".../x.py, .../y.py, 8/255 and planned / measured",
    ]


def test_wheels_are_unpacked_only_for_the_python_that_they_are_for(quick, tmp_path):
    wheel(tmp_path / "ant-1-py3-none-any.whl")
    (tmp_path / quick.TARGET).write_text("3.99 aarch64\n")
    with pytest.raises(SystemExit, match=r"for Python 3\.99 on aarch64\. Fetch it again"):
        quick.unpack(tmp_path, tmp_path / "site")
    (tmp_path / quick.TARGET).write_text(" ".join(quick.this_target()))
    quick.unpack(tmp_path, tmp_path / "site")
    assert (tmp_path / "site" / "ant.py").exists()


def test_a_pack_lacks_what_is_large_or_there_and_is_refused_if_too_big(load, tmp_path, monkeypatch):
    packer, asked, folder = load("gpu_pack"), [], tmp_path / "wheels"

    def pip(verb, *words):
        asked.extend(map(str, words))
        [target] = {word for word in words if isinstance(word, Path)} - {ROOT}
        for name in ("flwr", "numpy", "uv") if verb == "download" else ("fade_flower",):
            wheel(target / f"{name}-{len(asked)}-py3-none-any.whl", 1000)

    monkeypatch.setattr(packer, "pip", pip)
    packer.pack("3.12", "aarch64", folder)
    packed = sorted(folder.iterdir())
    assert [path.name.split("-")[0] for path in packed] == ["fade_flower", "flwr", "target.txt"]
    assert {"--python-version=3.12", "--platform=manylinux2014_aarch64"} < set(asked)
    assert {"flwr", "pytest", "pydantic"} < set(map(packer.name_in, asked))
    assert not [
        word for word in asked if word.startswith(("torch", "scipy", "flwr[", "transformers"))
    ]
    assert "transformers" in map(packer.name_in, packer.requirements(text=True))
    monkeypatch.setattr(packer, "MOST_BYTES", 2000)
    with pytest.raises(SystemExit, match="The wheels take over"):
        packer.pack("3.13", "x86_64", folder)
    assert sorted(folder.iterdir()) == packed
    assert (folder / "target.txt").read_text() == "3.12 aarch64\n"


def test_every_check_in_the_table_is_a_function(quick, load):
    checks = load("gpu_checks")
    assert all(callable(getattr(checks, check.name.split()[0])) for check in quick.CHECKS)
    assert {f"accuracy {path}" for path in checks.PATHS} < {check.name for check in quick.CHECKS}


@pytest.mark.slow
@pytest.mark.parametrize("is_spoilt", [False, True])
def test_the_check_of_gradients_finds_a_wrong_one(load, monkeypatch, is_spoilt):
    def compiled(model, compiler):
        model = torch.nn.Sequential(model)
        model.register_forward_pre_hook(lambda _, x: 0.6 * x[0] + 0.4 * x[0].detach())
        return model if is_spoilt else model[0]

    monkeypatch.setattr(load("support.gradients"), "Compiled", compiled)
    assert load("gpu_checks").gradients(CPU) is not is_spoilt


@pytest.fixture(params=["streamed", "lora", "text"])
def kind(request):
    if request.param == "text":  # Once the pretend GPU stands in for CUDA, this import fails.
        pytest.importorskip("transformers.models.bert.modeling_bert")
    return request.param


@pytest.mark.slow
def test_a_round_on_a_gpu_gives_the_cpus_update(load, kind, any_gpu):
    assert load("gpu_checks").update(torch.device("cuda"), kind)


@pytest.mark.slow
def test_the_check_of_updates_finds_a_step_that_is_too_short(load, monkeypatch):
    monkeypatch.setitem(load("support.agreement").PLAIN, "learning-rate", 0.1)
    assert not load("gpu_checks").update(CPU, "lora")


@pytest.mark.slow
def test_gpu_tests_are_collected_and_a_run_starts_without_optional_packages(load):
    missing = load("gpu_pack").LEFT_OUT | {"foolbox", "playwright", "ray", "tensorboard", "onnx"}
    names = ("report/test_report.py", "fleet/test_deployment.py", "training/test_update.py")
    files = [ROOT / "tests" / name for name in names]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({sorted(missing)}));"
        "import client_app, server_app, fade_flower.app.launch.runtimes, pytest;"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    options = ["-m", "gpu", "--collect-only", "-q", "-rs", "-p", "no:cacheprovider"]
    plain = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-c", code, *options, *files]
    printed = subprocess.check_output(command, env=os.environ | plain, text=True)
    assert "test_report.py needs " in printed
    assert "test_update.py::" in printed
