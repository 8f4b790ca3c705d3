"""`released-app/` holds the files that `fade new` wrote in version 0.1.0. Never change them."""

import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import FADE, ROOT, TINY, as_pairs, checkpoint, summary, train


@pytest.mark.slow
def test_an_app_folder_of_the_first_release_trains_the_same_model():
    shutil.copytree(ROOT / "tests/released-app", "app")
    Path("app/pyproject.toml").touch()
    given = {"strategy": "fedbn", "fleet-file": "mixed"}  # So that nodes evaluate, and a hook runs.
    command = [*FADE, "run", "--runtime", "local", "--out", "run", *as_pairs(TINY | given)]
    subprocess.run(command, cwd="app", check=True)
    assert checkpoint("app/run") == checkpoint(run := train("today", given, nodes=1))
    assert summary("app/run")["energy"]["bytes_up"] == summary(run)["energy"]["bytes_up"]
    assert summary("app/run")["own_code"] == {}
