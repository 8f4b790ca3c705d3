"""The example app, under `flwr run` on Ray. It has a private home and ports, and calls nobody."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, write_tree


@pytest.mark.slow
@pytest.mark.lengthy
def test_the_quickstart_trains_under_flwr_run(family, private_flower):
    for part in ("client-0/train", "client-0/test", "client-1/train"):
        write_tree(f"images/{part}", shape=(28, 28))
    shutil.copytree(ROOT / "examples/quickstart", "app")

    config = f"num-server-rounds=2 budgets='2-modules' folder='{Path.cwd()}'"
    printed, _ = family.run("flwr", "run", "app", "--stream", "--run-config", config)
    assert "2 on 2-modules: conv1 | conv2..fc2, by the whole model's loss" in printed, printed
    assert Path("final_model.pt").exists(), printed
    state = torch.load("final_model.pt")
    assert len(state) == 18
    assert state["norm1.num_batches_tracked"] == state["norm2.num_batches_tracked"] == 2 * 4
