"""Models whose answers depend on chance, or on their batch."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, all_in, as_pairs, summary, train, write_tree
from torch import nn

from fade_flower.core.data.samples import DataSpec
from fade_flower.core.evaluation.dependence import dependence
from fade_flower.core.models.architecture import Architecture
from fade_flower.core.models.backbones import SHIPPED

WARNING = "depends on the other images in its batch"
RUN = all_in(2, model="odd:build", budgets="full", num_server_rounds=1)


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, features):
        return self.function(features)


@pytest.mark.parametrize(
    ("layer", "causes"),
    [
        (nn.BatchNorm2d(4), []),
        (nn.Dropout(), []),
        (nn.InstanceNorm2d(4), []),
        (Applies(lambda x: x + 0 * torch.rand_like(x)), []),
        (nn.BatchNorm2d(4, track_running_stats=False), ["batch"]),
        (Applies(lambda x: x / x.max()), ["batch"]),
        (Applies(lambda x: x + 0.01 * x.roll(1, 0)), ["batch"]),
        (Applies(lambda x: F.dropout(x, 0.01)), ["chance"]),
        (Applies(lambda x: x + 1e-4 * torch.randn_like(x)), ["chance"]),
        (Applies(lambda x: x.flip(3) if torch.rand(()) < 0.5 else x), ["chance"]),
    ],
)
def test_a_model_is_judged_by_what_it_does(layer, causes):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), layer, nn.Flatten(), nn.Linear(144, 3)).eval()
    state = torch.get_rng_state()
    assert dependence(model, (1, 8, 8)) == causes
    assert torch.get_rng_state().equal(state)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_no_shipped_model_raises_an_alarm(name):
    spec = DataSpec((3, 32, 32), ("a", "b", "c"))
    assert dependence(Architecture(name, spec, "batch").build().eval(), spec.shape) == []


@pytest.fixture
def odd():
    Path("odd.py").write_text(
        "from torch import nn\n"
        "def build(channels, classes):\n"
        "    norm = nn.BatchNorm2d(channels, track_running_stats=False)\n"
        "    first = nn.Sequential(nn.AdaptiveAvgPool2d(4), norm, nn.Flatten())\n"
        "    return [first, nn.Linear(16 * channels, classes)]\n"
    )


def forget(path, **old):
    """As version 0.1.0 would have written it."""

    def without(found):
        known = {key: value for key, value in found.items() if key != "depends_on"}
        return known | old if "depends_on" in found else known

    path.write_text(json.dumps(json.loads(path.read_text(), object_hook=without)))


@pytest.mark.slow
def test_every_account_of_a_run_warns(odd, fade, log):
    run = train("a", RUN)
    assert (summary(run)["depends_on"], summary(run)["trusted"]) == (["batch"], False)
    for text in (log.text, summary(run)["warnings"][0], (run / "model-card.md").read_text()):
        assert WARNING in text

    forget(run / "summary.json", warnings=[], trusted=None)
    (run / "model-card.md").unlink()
    assert not fade("report", run)[0]
    for name in ("report.html", "model-card.md"):
        assert (run / name).read_text().count(WARNING) == 1
    assert WARNING in fade("evaluate", run, "--no-checks")[1]
    for words in (["--no-checks"], ["--epsilon", 0], ["--attack", "autoattack", "--epsilon", 0]):
        report = json.loads(fade("evaluate", run, "--json", *words)[1])
        assert report["trusted"] is False
        assert WARNING in report["warnings"][-1]


def test_it_is_found_when_devices_hold_the_images(odd):
    nodes = [{"partition-id": n, "data-dir": write_tree(f"own{n}", seed=n)} for n in range(2)]
    result = summary(train("a", RUN | {"dataset": "folder"}, nodes=nodes))
    assert (result["tested_on"], result["trusted"]) == ("devices", False)
    assert WARNING in result["warnings"][0]


@pytest.mark.slow
def test_a_comparison_warns_even_if_its_records_are_older(odd, fade):
    words = "compare", "fade", "--out", "c", "--runtime", "local", "--seeds", 1
    words += (*as_pairs(TINY | RUN | {"epsilon": 0}),)
    assert not fade(*words)[0]
    for path in Path("c").rglob("*.json"):
        forget(path, warnings=[], trusted=True)
    assert not fade("report", "c")[0]
    assert WARNING in Path("c/report.html").read_text()
    assert WARNING in fade(*words)[1]
    for name in ("table.csv", "table.md", "table.tex"):
        assert WARNING in Path("c", name).read_text()
    assert (
        json.loads(Path("c/comparison.json").read_text())["rows"][0]["results"][0]["trusted"]
        is False
    )
