"""Small runs and small datasets, shared by the tests."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fade_flower.app.launch.app_folder import load_apps
from fade_flower.app.launch.local_grid import LocalGrid, simulated_nodes
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.runs.folder import RunFolder
from fade_flower.federation.settings import Settings

ROOT = Path(__file__).parent.parent
FADE = [sys.executable, "-m", "fade_flower"]
CPU = torch.device("cpu")

MEASURED = ("seconds", "devices", "device_seconds", "device_peak_bytes", "energy")
ANY_STRATEGY = {
    "num-clients": 12,
    "clients-per-round": 4,
    "num-server-rounds": 2,
    "budgets": "25%:full, 25%:2-modules, 50%:3-modules",
    "local-steps": 2,
    "batch-size": 8,
    "attack-steps": 2,
    "evaluate-samples": 4,
    "test-samples": 4,
    "device": "cpu",
    # So that simulated clients round as devices do, on any processor.
    "bfloat16-attack": False,
    "skip-tactics": False,
    "report": False,
}
TINY = {"strategy": "fade"} | ANY_STRATEGY


def tiny(changes=None):
    return Settings.read(TINY | (changes or {})).resolved()


def start_of(changes=None):
    return RunExperiment(tiny(changes)).start_tensors()


def all_in(count, **more):
    """Settings under which this many clients, with equal shards, all train in every round."""
    return {"num-clients": count, "clients-per-round": count, "split": "iid", "epsilon": 0.1} | {
        key.replace("_", "-"): value for key, value in more.items()
    }


def assert_all(tensor, value):
    torch.testing.assert_close(tensor, torch.full_like(tensor, value), rtol=1e-5, atol=1e-5)


def as_pairs(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def train(out, changes=None, *, nodes=2, through=None, base=TINY, grid=LocalGrid):
    """Run both apps in this process. `through(app, message, context)` stands between them."""
    server, client = load_apps()
    app = (lambda message, context: through(client, message, context)) if through else client
    configs = simulated_nodes(nodes) if isinstance(nodes, int) else nodes
    grid = grid(app, configs, {**base, "output-dir": str(out), **(changes or {})})
    server(grid, grid.server_context)
    return Path(out)


def checkpoint(run):
    return (Path(run) / "checkpoint.safetensors").read_bytes()


def weights(run):
    folder = RunFolder(run)
    return folder.read_tensors(folder.checkpoint)


def summary(run):
    return json.loads((Path(run) / "summary.json").read_text())


def metrics(run):
    """Without what is measured, which is all that differs between equal runs."""
    lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key not in MEASURED} for line in lines]


def random_images(count, shape=(12, 12, 3), seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, *shape), dtype=np.uint8)


def save_image(pixels, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)


def write_tree(root, classes=("ant", "bee", "cat"), count=10, shape=(12, 12, 3), seed=0):
    """A tidy `<class>/<image>` tree. Returns its absolute path."""
    images = iter(random_images(len(classes) * count, shape, seed))
    for name in classes:
        for number in range(count):
            save_image(next(images), Path(root, name, f"{number}.png"))
    return str(Path(root).resolve())
