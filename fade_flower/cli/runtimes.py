"""The two ways to run the apps: under Flower's simulation on Ray, or inside this process."""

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
from fade_flower.cli.cluster import Machine, federation_config, survey
from fade_flower.cli.display import Display
from fade_flower.errors import FadeError
from fade_flower.federation.local_grid import LocalGrid, simulated_nodes
from fade_flower.files import cache_home
from fade_flower.runs.folder import RunFolder
from fade_flower.runs.progress import TAG
from fade_flower.settings import Settings

BEYOND_LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
# Flower and Ray report usage and listen on every interface unless they are told not to.
STAY_LOCAL = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    BEYOND_LOOPBACK: "0",
}
LINES_SHOWN_ON_CRASH = 30


def run_here(settings: Settings, nodes: int | None) -> None:
    server, client = load_apps()
    grid = LocalGrid(client, simulated_nodes(nodes or 1), settings.written())
    server(grid, grid.server_context)


def run_on_ray(settings: Settings, nodes: int | None, display: Display) -> None:
    machines, on_cluster = _machines(settings), _on_cluster()
    resources = federation_config(
        machines, nodes=nodes, cohort=settings.clients_per_round, starts_ray=not on_cluster
    )
    if on_cluster:
        cores, gpus = map(sum, zip(*machines, strict=True))
        display.show(f"On a Ray cluster. Machines: {len(machines)}, cores: {cores}, GPUs: {gpus}")
    # The guard deletes the workspace, also when this process is killed. A cluster's machines
    # read the app from it, so there it lies beside the run folder, which they share.
    shared = Path(settings.output_dir).parent if on_cluster else None
    workspace = Path(tempfile.mkdtemp(prefix=".fade-" if shared else "fade-", dir=shared))
    lay_out(workspace / "app", current_app())
    (workspace / "run.toml").write_text(tomli_w.dumps(settings.written()), encoding="utf-8")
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


def _on_cluster() -> bool:
    """Ray's own variable, in which `local` asks for a new Ray."""
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def _machines(settings: Settings) -> list[Machine]:
    if _on_cluster():
        with tempfile.TemporaryDirectory(prefix="fade-") as home:
            machines = survey(private_environment(Path(home)))
    else:
        machines = [Machine(torch.get_num_threads(), torch.cuda.device_count())]
    return [each._replace(gpus=0) if settings.device == "cpu" else each for each in machines]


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
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "PATH": os.pathsep.join(scripts),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
    }
    if not _on_cluster():
        environment["RAY_TMPDIR"] = str(home)
    elif BEYOND_LOOPBACK not in os.environ:  # The other machines must reach this one.
        del environment[BEYOND_LOOPBACK]
    # Ray sets it to each node's share of the cores, but only if it is unset.
    environment.pop("OMP_NUM_THREADS", None)
    return environment
