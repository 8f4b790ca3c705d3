"""The two ways to run the apps: under Flower's simulation on Ray, or inside this process."""

import math
import os
import site
import subprocess
import sys
import sysconfig
import tempfile
from collections import deque
from pathlib import Path

import tomli_w
import torch

from fade_flower.cli.app_folder import current_app, lay_out, load_apps
from fade_flower.cli.display import Display
from fade_flower.errors import FadeError
from fade_flower.federation.local_grid import LocalGrid, simulated_nodes
from fade_flower.files import cache_home
from fade_flower.hardware import pick_device
from fade_flower.runs.folder import RunFolder
from fade_flower.runs.progress import TAG
from fade_flower.settings import Settings

# Flower and Ray report usage and listen on every interface unless they are told not to.
STAY_LOCAL = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
LINES_SHOWN_ON_CRASH = 30


def run_here(settings: Settings, nodes: int | None) -> None:
    server, client = load_apps()
    grid = LocalGrid(client, simulated_nodes(nodes or 1), settings.written())
    server(grid, grid.server_context)


def run_on_ray(settings: Settings, nodes: int | None, display: Display) -> None:
    # The guard deletes the workspace, also when this process is killed.
    workspace = Path(tempfile.mkdtemp(prefix="fade-"))
    lay_out(workspace / "app", current_app())
    (workspace / "run.toml").write_text(tomli_w.dumps(settings.written()), encoding="utf-8")
    gpus = torch.cuda.device_count() if pick_device(settings.device).type == "cuda" else 0
    resources = federation_config(nodes, torch.get_num_threads(), gpus, settings.clients_per_round)
    command = [sys.executable, "-P", "-m", "fade_flower.cli.guard", str(workspace)]
    command += [str(workspace / "app"), "--stream", "--run-config", str(workspace / "run.toml")]
    command += ["--federation-config", resources]

    flowers_lines = deque[str](maxlen=LINES_SHOWN_ON_CRASH)
    with subprocess.Popen(
        command,
        env=private_environment(workspace),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as guard:
        assert guard.stdin is not None
        assert guard.stdout is not None
        try:
            for line in guard.stdout:
                if line.startswith(TAG):
                    display.show(line.removeprefix(TAG).rstrip())
                else:
                    flowers_lines.append(line)
        finally:
            guard.stdin.close()
            guard.wait()

    # `flwr run` exits with 0 whatever happened, so ask the folder.
    summary = RunFolder(settings.output_dir).read_summary()
    if summary["status"] != "finished":
        crash = "The run stopped unexpectedly. Flower's last lines:\n" + "".join(flowers_lines)
        raise FadeError(summary.get("error") or crash.rstrip())


def federation_config(nodes: int | None, cores: int, gpus: int, cohort: int) -> str:
    """By default a node for each GPU, or for every four cores: its clients share one GIL."""
    nodes = nodes or min(gpus or math.ceil(cores / 4), cohort)
    values = {
        "num-supernodes": nodes,
        "init-args-num-cpus": cores,
        "client-resources-num-cpus": max(1, cores // nodes),
        "client-resources-num-gpus": 1 / math.ceil(nodes / gpus) if gpus else 0.0,
    }
    return " ".join(f"{key}={value}" for key, value in values.items())


def private_environment(home: Path) -> dict[str, str]:
    """For Flower and Ray processes that share nothing with the user's own, and call nobody."""
    # Without this file in its home, Ray asks the cloud metadata address who its provider is.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    scripts = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    environment = {
        **STAY_LOCAL,
        **os.environ,
        "HOME": str(home),
        "XDG_CACHE_HOME": str(cache_home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "FLWR_HOME": str(home / "flwr"),
        "RAY_TMPDIR": str(home),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "PATH": os.pathsep.join(scripts),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
    }
    # Ray sets it to each node's share of the cores, but only if it is unset.
    environment.pop("OMP_NUM_THREADS", None)
    return environment
