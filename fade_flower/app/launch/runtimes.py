"""The two ways to simulate: under Flower on Ray, or inside this process."""

import os
import site
import tempfile
from pathlib import Path

import torch

from fade_flower.app.launch.app_folder import current_app, lay_out, load_apps
from fade_flower.app.launch.cluster import Machine, federation_config, survey, usual_nodes
from fade_flower.app.launch.display import Display
from fade_flower.app.launch.local_grid import LocalGrid, simulated_nodes
from fade_flower.app.launch.superlink import (
    FLOWER_STAYS_LOCAL,
    SuperLink,
    flowers_environment,
    temporary_root,
)
from fade_flower.core.files import cache_home, state_home, write_whole
from fade_flower.federation.settings import Settings

RAYS_FILE = "ray_bootstrap_config.yaml"
BEYOND_LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
# Ray reports usage and listens on every interface unless it is told not to.
STAY_LOCAL = {**FLOWER_STAYS_LOCAL, "RAY_USAGE_STATS_ENABLED": "0", BEYOND_LOOPBACK: "0"}


def run_here(settings: Settings, nodes: int | None) -> None:
    server, client = load_apps()
    grid = LocalGrid(client, simulated_nodes(nodes or 1), settings.written())
    server(grid, grid.server_context)


def needs_ray(settings: Settings, nodes: int | None) -> bool:
    """Return whether a simulation should run on Ray.

    With a single node on this machine, it would only add its start.
    """
    if _on_cluster():
        return True
    return (nodes or usual_nodes(_machines(settings), settings.clients_per_round)) > 1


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
    prefix = ".fade-" if shared else "fade-"
    workspace = Path(tempfile.mkdtemp(prefix=prefix, dir=shared or temporary_root()))
    lay_out(workspace / "app", current_app())
    link = SuperLink(workspace, private_environment(workspace), ["--insecure", "--simulation"])
    link.run(settings, display, flags=["--federation-config", resources], beside=[])


def _on_cluster() -> bool:
    """Return whether Ray's own variable names a cluster. There, `local` asks for a new Ray."""
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def _machines(settings: Settings) -> list[Machine]:
    if _on_cluster():
        with tempfile.TemporaryDirectory(prefix="fade-") as home:
            machines = survey(private_environment(Path(home)))
    else:
        machines = [Machine(torch.get_num_threads(), torch.cuda.device_count())]
    return [each._replace(gpus=0) if settings.device == "cpu" else each for each in machines]


def private_environment(home: Path) -> dict[str, str]:
    """Return an environment in which Flower and Ray keep apart from the user's, and call nobody."""
    # Without this file in its home, Ray asks the cloud metadata address who its provider is.
    (linked := home / "home").mkdir(exist_ok=True)
    write_whole(linked / RAYS_FILE, b"{}\n")
    for entry in Path.home().glob("*"):  # A user's code may read `~/data`, and a logger its login.
        if entry.name not in (RAYS_FILE, ".ray") and not (linked / entry.name).is_symlink():
            (linked / entry.name).symlink_to(entry)
    environment = {
        **STAY_LOCAL,
        **flowers_environment(home / "flwr"),
        "HOME": str(linked),
        "XDG_CACHE_HOME": str(cache_home()),
        "XDG_STATE_HOME": str(state_home()),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    if not _on_cluster():
        environment["RAY_TMPDIR"] = str(home)
    elif BEYOND_LOOPBACK not in os.environ:  # The other machines must reach this one.
        del environment[BEYOND_LOOPBACK]
    # Ray sets it to each node's share of the cores, but only if it is unset.
    environment.pop("OMP_NUM_THREADS", None)
    return environment
