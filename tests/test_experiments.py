import math
import sys

import pytest
import torch
from helpers import ROOT
from torch import nn

from fade_flower.app.cli.compare_file import Flags, design_of
from fade_flower.app.comparison.kept import Origin, Outcome
from fade_flower.app.launch.app_folder import merged
from fade_flower.core.training.recipe import local_steps
from fade_flower.federation.settings import Settings


@pytest.fixture(autouse=True)
def _importable():
    sys.path.insert(0, str(ROOT / "experiments"))


@pytest.mark.parametrize("size", ["small", "paper"])
def test_every_row_has_valid_settings_and_a_folder_of_its_own(size, tmp_path):
    from lab.making import Lab
    from lab.rows import HERE, ROWS, base_config

    rows = {row for each in ROWS.values() for row in each}
    for row in rows:
        files = base_config(size, row.dataset), HERE / f"{row.config}.toml"
        assert Settings.read(merged(*files, dict(row.changes))).dataset == row.dataset
    assert len(set(map(Lab(tmp_path, size, 1, {}, 1).folder, rows))) == len(rows)


def test_every_row_of_the_long_table_is_valid_and_takes_as_many_steps():
    file = ROOT / "experiments/table/fashion-mnist.toml"
    for row in design_of([str(file)], Flags((), {}, (), None)).spread().rows:
        settings = Settings.read(row.given)
        rounds = range(1, settings.num_server_rounds + 1)
        steps = sum(local_steps(settings, number, 0, 540) for number in rounds)
        assert steps == pytest.approx(800, rel=0.01)
        assert (settings.clients_per_round, settings.batch_size) == (10, 32)


def test_the_gradient_gap_by_hand():
    from lab.gradient_gap import gap_between

    # The features are 0, so dL/dlogits = (-0.5, 0.5). The head reads the first feature, which
    # gives the gradient (-0.5, 0). The rest reads both, twice as strongly: (-1, -1).
    module, head, rest = (nn.Linear(inputs, 2, bias=False) for inputs in (1, 2, 2))
    module.weight.data.zero_()
    head.weight.data = torch.tensor([[1.0, 0], [0, 0]])
    rest.weight.data = torch.tensor([[2.0, 2], [0, 0]])
    gap = gap_between(module, head, rest, torch.ones(1, 1), torch.zeros(1, dtype=torch.long))
    assert gap == pytest.approx((math.sqrt(1.25), math.sqrt(1.25 / 2), math.sqrt(0.5)))


@pytest.mark.parametrize(
    "name", ["table/fashion-mnist", "recipes/presets", "text/robust", "text/banking77"]
)
def test_the_kept_results_are_of_the_settings_that_their_table_has_today(name):
    design = design_of([str(ROOT / f"experiments/{name}.toml")], Flags((), {}, (), None)).spread()
    checked = 0
    for row in design.rows:
        for file in (design.results / row.folder({}, 0).parts[1]).rglob("seed-0.json"):
            tuned = dict([file.parent.name.split("=")]) if row.tuned else {}
            stored = Outcome.model_validate_json(file.read_bytes()).origin
            settings = Settings.read(row.given | tuned).resolved()
            assert not stored.difference(Origin.of(settings, stored.data_fingerprint, {})), file
            checked += 1
    assert checked
