"""`format-2/` is the first folder with its frozen weights apart, and must never be made again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import metrics, summary
from safetensors.torch import load_file

import fade_flower
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.withdrawal import last_clean_round

WRITTEN = Path(__file__).with_name("format-2")
MODEL = "model.safetensors"


@pytest.fixture
def run():
    """Without the model, so that all rests on the checkpoints and the frozen weights."""
    return Path(shutil.copytree(WRITTEN, "run", ignore=shutil.ignore_patterns(MODEL)))


def test_its_checkpoints_find_their_frozen_weights(run):
    assert last_clean_round(RunFolder(run), first=3) == 2
    loaded = dict(fade_flower.load_model(run).state_dict())
    torch.testing.assert_close(loaded, load_file(WRITTEN / MODEL), rtol=0, atol=0)


def test_it_scores_as_its_summary_says(run, fade):
    found = json.loads(fade("evaluate", run, "--no-checks", "--json")[1])
    assert found["clean_accuracy"] == pytest.approx(summary(WRITTEN)["clean_accuracy"], abs=0.03)


def test_it_resumes_and_counts_no_download_again(run, script):
    script(lambda call, name, tensor: tensor)
    fade_flower.run(out=run, resume=True, runtime="local", num_server_rounds=4, test_samples=4)
    *before, last = metrics(run)
    assert before == metrics(WRITTEN)
    assert last["bytes_down"] == last["bytes_up"] < before[0]["bytes_down"]
    torch.testing.assert_close(load_file(run / MODEL), load_file(WRITTEN / MODEL))
