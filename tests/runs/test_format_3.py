"""`format-3/` is the first folder with the cascade's figure, and must never be made again."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import metrics, summary

import fade_flower

WRITTEN = Path(__file__).with_name("format-3")


@pytest.fixture
def run():
    return Path(shutil.copytree(WRITTEN, "run"))


@pytest.mark.slow
def test_it_scores_as_its_summary_says(run, fade):
    found = json.loads(fade("evaluate", run, "--no-checks", "--json")[1])
    for key in ("clean_accuracy", "pgd_accuracy", "robust_accuracy"):
        assert found[key] == pytest.approx(summary(WRITTEN)[key], abs=0.03)


def test_it_resumes_on_the_same_cut(run, script):
    script(lambda call, name, tensor: tensor)
    fade_flower.run(out=run, resume=True, runtime="local", num_server_rounds=4, test_samples=1)
    *before, last = metrics(run)
    assert before == metrics(WRITTEN)
    assert set(last["module_starts"]) == set(before[0]["module_starts"]) != {0}
