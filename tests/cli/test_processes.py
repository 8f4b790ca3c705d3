"""Real runs on Ray. Each has a private home and ports, and calls nobody."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import tomli_w
from family import read_until
from helpers import ANY_STRATEGY, FADE, ROOT, TINY, as_pairs, checkpoint, metrics, summary, train

pytestmark = pytest.mark.slow

LONG = TINY | {"num-server-rounds": 25}
ON_RAY = "--runtime", "ray"


def test_flwr_run_from_the_clone(family, private_flower):
    for name in ("RAY_TMPDIR", "no_proxy", "NO_PROXY"):  # The app must see to these itself.
        del family.environment[name]
    (scratch := private_flower / "a batch job's scratch".ljust(110, "x")).mkdir()
    family.environment["TMPDIR"] = str(scratch)
    hundred = TINY | {"num-clients": 100}
    Path("run.toml").write_text(tomli_w.dumps(hundred | {"output-dir": "a"}))
    shutil.copytree(ROOT, "clone", ignore=shutil.ignore_patterns(".*"))

    printed, _ = family.run("flwr", "run", "clone", "--stream", "--run-config", "run.toml")
    assert "(2 simulated SuperNodes)" in printed
    assert f"[fade] Run folder: {Path('a').resolve()}" in printed
    assert checkpoint("a") == checkpoint(train("b", hundred, nodes=1))

    wrong = "output-dir='a' resume=true seed=1"
    printed, _ = family.run("flwr", "run", "clone", "--stream", "--run-config", wrong)
    assert "seed is 0 in the run, not 1" in printed
    assert "num-clients" not in printed
    assert "Traceback" not in printed


@pytest.mark.lengthy
def test_kill_then_ctrl_c_then_resume_equals_the_unbroken_run(family):
    with family.start(*FADE, "run", *as_pairs(LONG), *ON_RAY, "--out", "a") as process:
        read_until(process, "round 2/25")
        assert len(family.alive()) > 4
        process.kill()
    assert family.dies_out()
    killed_at = summary("a")["rounds"]

    with family.start(*FADE, "run", "--resume", "--out", "a", "--nodes", "2") as process:
        read_until(process, f"round {killed_at + 2}/25")
        os.killpg(process.pid, signal.SIGINT)
        printed = process.communicate(timeout=60)[0]
    assert process.returncode == 130
    assert f"fade run --resume --out {Path('a').resolve()}" in printed
    assert "Traceback" not in printed
    assert summary("a")["status"] == "interrupted"
    assert family.dies_out()

    assert family.run(*FADE, "run", "--resume", "--out", "a", "--runtime", "local")[1] == 0
    unbroken = train("b", LONG)
    assert checkpoint("a") == checkpoint(unbroken)
    assert metrics("a") == metrics(unbroken)


# Unlike `ray start`, this joins a second machine while Ray is held to loopback.
TWO_MACHINES = """
import os, signal
from ray.cluster_utils import Cluster
cluster = Cluster()
for name in ("head", "worker"):
    os.environ["MACHINE"] = os.path.abspath(name)
    cluster.add_node(num_cpus=1, include_dashboard=False)
print("up at", cluster.address)
signal.pause()
"""


@pytest.mark.lengthy
def test_a_cluster_of_two_machines_gives_the_same_run(family, private_flower):
    Path("mine.py").write_text(
        "import os, pathlib\n"
        "from torch import nn\n"
        "class Telling(nn.Linear):\n"
        "    def forward(self, x):\n"
        "        if 'MACHINE' in os.environ: pathlib.Path(os.environ['MACHINE']).touch()\n"
        "        return super().forward(x)\n"
        "def build(): return [nn.Flatten(), Telling(784, 10)]\n"
    )
    given = TINY | {"model": "mine:build", "budgets": "full", "test-samples": 300}
    with tempfile.TemporaryDirectory() as short:  # pytest's paths are too long for Ray's sockets.
        family.environment["RAY_TMPDIR"] = short
        with family.start(sys.executable, "-c", TWO_MACHINES) as cluster:
            try:
                family.environment["RAY_ADDRESS"] = read_until(cluster, "up at").split()[-1]
                printed, status = family.run(*FADE, "run", *as_pairs(given), "--out", "a")
            finally:
                family.kill()
    assert status == 0, printed
    assert "Machines: 2, cores: 2" in printed
    assert Path("head").exists()
    assert Path("worker").exists()
    here = train("b", given, nodes=1)
    assert checkpoint("a") == checkpoint(here)
    assert summary("a")["robust_accuracy"] == summary(here)["robust_accuracy"]


def test_ctrl_c_in_one_process(family):
    endless = LONG | {"num-server-rounds": 1000, "local-steps": 20}
    with family.start(
        *FADE, "run", *as_pairs(endless), "--runtime", "local", "--out", "a"
    ) as process:
        read_until(process, "round 1/")
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        printed = process.communicate(timeout=60)[0]
    assert (process.returncode, summary("a")["status"]) == (130, "interrupted")
    assert "Traceback" not in printed


@pytest.mark.lengthy
def test_when_all_clients_fail_so_does_the_command(family):
    Path("mine.py").write_text(
        "from torch import nn\n"
        "class Faulty(nn.Linear):\n"
        "    def forward(self, x):\n"
        "        assert x.is_meta, 'no real data, please'\n"
        "        return super().forward(x)\n"
        "def build(): return [nn.Flatten(), Faulty(784, 10)]\n"
    )
    given = TINY | {"model": "mine:build", "budgets": "full"}
    printed, status = family.run(*FADE, "run", *as_pairs(given), *ON_RAY, "--out", "a")
    assert status == 1
    assert printed.endswith(
        "Error: Every client failed in round 1: AssertionError: no real data, please\n"
    )
    assert summary("a")["status"] == "failed"
    assert family.dies_out()


@pytest.mark.lengthy
def test_a_wheel_trains_outside_the_checkout(family, tmp_path):
    install = ["install", "--no-deps", "--no-build-isolation", "--no-index", "--target", "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, ROOT], check=True, capture_output=True)
    tops = {path.name for path in Path("site").iterdir() if path.suffix != ".dist-info"}
    assert tops == {"bin", "fade_flower", "fade_flower_assets"}

    family.environment["PYTHONPATH"] = str(tmp_path / "site")
    where = "from fade_flower.app.launch.app_folder import shipped_app; print(shipped_app())"
    assert family.run(sys.executable, "-c", where)[0].startswith(str(tmp_path))
    given = as_pairs(ANY_STRATEGY | {"report": True, "norm-sharing": "local"})
    printed, status = family.run("site/bin/fade", "run", "example", *given, *ON_RAY, "--out", "a")
    assert status == 0, printed
    assert summary("a")["status"] == "finished"
    assert Path("a/report.html").exists()
    assert family.dies_out()
