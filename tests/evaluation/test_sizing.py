"""Evaluation in little memory."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from helpers import CPU, all_in, metrics, summary, tiny, train, write_tree
from torch import nn

from fade_flower import FadeError
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core import memory
from fade_flower.core.data.images import Images
from fade_flower.core.evaluation import batches, sizing
from fade_flower.core.evaluation.accuracy import ROBUST, ModelUnderTest, Pgd, judge
from fade_flower.core.evaluation.attackers import AutoAttack, RandomSearch
from fade_flower.core.seeds import draw_seed, rng
from fade_flower.core.training.attacks import AttackSpec
from fade_flower.federation.server.evaluator import Evaluator
from fade_flower.methods.mkd import probe

# With steps of 0, an image's verdict is that of its random start.
START_ONLY = AttackSpec(0.2, 0, 1)
MODEL = """
import torch
from torch import nn

sizes, most = set(), 1000

class Hungry(nn.Flatten):
    def forward(self, x):
        if not x.is_meta and not self.training:
            if len(x) > most:
                torch.empty(2**60, dtype=torch.uint8)
            sizes.add(len(x))
        return super().forward(x)

def build(classes):
    last = nn.Sequential(Hungry(), nn.Linear(98, classes))
    return [nn.Sequential(nn.AvgPool2d(4), nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2)), last]
"""
RUN = all_in(2, model="hungry:build", budgets="full", batch_size=2, num_server_rounds=1)
RUN |= {"test-samples": 30, "evaluate-samples": 12, "epsilon": 0.02}


@pytest.fixture
def hungry(monkeypatch):
    """A model that notes its batches in eval mode, and fails to allocate for more than `most`."""
    Path("hungry.py").write_text(MODEL)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sizing.gc, "collect", lambda: None)  # It takes most of a test's time.
    import hungry

    return hungry


class Threshold(nn.Module):
    """Class 1 if the mean pixel is over a half."""

    def __init__(self):
        super().__init__()
        self.sizes = set()

    def forward(self, pixels):
        self.sizes.add(len(pixels))
        over = pixels.flatten(1).mean(dim=1) - 0.5
        return torch.stack([-over, over], dim=1)


def grey(count, side=1):
    """Of class 0. Every third is too bright for it, and the rest are 0.4."""
    levels = np.where(np.arange(count) % 3, 102, 200).astype(np.uint8)
    return Images.of(np.tile(levels[:, None, None], (1, side, side)), np.zeros(count, int))


@pytest.mark.parametrize("batch", [100, 7, 1])
def test_a_start_is_the_next_draw_of_its_blocks_generator_in_any_batch(batch):
    expected = np.zeros(130, bool)
    for first, stop in ((0, 100), (100, 130)):
        right = [at for at in range(first, stop) if at % 3]
        generator = torch.Generator().manual_seed(draw_seed(rng(0, "evaluation", first)))
        expected[right] = torch.rand(len(right), generator=generator) < 0.75
    verdicts = judge(ModelUnderTest(Threshold()), grey(130), Pgd(START_ONLY), CPU, batch)
    assert verdicts[:, ROBUST].tolist() == expected.tolist()


@pytest.mark.parametrize("attacker", [Pgd(START_ONLY, restarts=3), RandomSearch(0.2, queries=2)])
def test_no_verdict_depends_on_the_batch(attacker):
    model, images = Threshold(), grey(110, side=2)
    small = judge(ModelUnderTest(model), images, attacker, CPU, 3)
    assert max(model.sizes) == 3
    assert 0 < small[:, ROBUST].sum() < 73
    assert (small == judge(ModelUnderTest(model), images, attacker, CPU, 100)).all()


def test_autoattack_meets_the_same_images_in_any_batch():
    def met(batch):
        seen, model = set(), Threshold()
        model.register_forward_pre_hook(lambda _, x: seen.update(x[0].flatten().tolist()))
        assert not judge(ModelUnderTest(model), grey(12), AutoAttack(0.2, 2), CPU, batch)[
            :, ROBUST
        ].any()
        assert max(model.sizes) == min(batch, 12)
        return seen

    assert met(3) == met(100)


def test_a_gpu_that_searches_for_algorithms_meets_few_sizes(monkeypatch):
    plain, padded, attacker = Threshold(), Threshold(), Pgd(START_ONLY, restarts=9)
    expected = judge(ModelUnderTest(plain), grey(330), attacker, CPU, 100)
    monkeypatch.setattr(batches, "searches_for_algorithms", lambda device: True)
    assert (judge(ModelUnderTest(padded), grey(330), attacker, CPU, 100) == expected).all()
    assert len(plain.sizes) > 12
    assert padded.sizes == {7, 25, 50, 75, 100}


@pytest.mark.parametrize(("free", "batch"), [(10**6, 100), (19_999, 50), (2_000, 6), (100, 1)])
def test_a_batch_takes_at_most_half_of_what_is_free(monkeypatch, free, batch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: free)
    assert sizing.fitting_batch(100, CPU) == batch


def test_one_image_is_tried_only_where_that_cannot_get_the_process_killed(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**20)
    with pytest.raises(FadeError, match="even one image at a time: that needs 3MiB, of 1MiB"):
        sizing.fitting_batch(3 * 2**20, CPU)
    monkeypatch.setattr(sizing, "left_by_rlimits", lambda: 2**20)
    assert sizing.fitting_batch(3 * 2**20, CPU) == 1


def test_other_errors_are_not_taken_for_a_lack_of_memory():
    with pytest.raises(ZeroDivisionError):
        sizing.shrinking(lambda batch: 1 / 0, 100)


def figures(run):
    return metrics(run), {key: value for key, value in summary(run).items() if key != "energy"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"test-samples": 110, "clients-at-once": 2},
        {"evaluate-beside": True},
        {"strategy": "fedbn"},
        {
            "strategy": "fedprophet",
            "budgets": "2-modules",
            "num-server-rounds": 2,
            "recipe": "textbook",
        },
    ],
    ids=["side by side", "beside", "fedbn", "fedprophet"],
)
def test_a_run_has_the_same_figures_in_little_memory(hungry, monkeypatch, changes):
    expected = figures(train("roomy", RUN | changes))
    assert max(hungry.sizes) > 12

    hungry.most = 12
    assert figures(train("failing", RUN | changes)) == expected

    # The attack keeps seven copies of an image, so half of this is too little for 25 images.
    hungry.most, hungry.sizes = 1000, set()
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2 * 24 * 7 * 4 * 28 * 28)
    assert figures(train("planned", RUN | changes)) == expected
    assert max(hungry.sizes) <= 12


def test_a_device_goes_by_its_free_memory_as_well_as_its_budget(hungry, monkeypatch):
    given = RUN | {"dataset": "folder", "num-clients": 1, "clients-per-round": 1}
    folder = write_tree("own", count=60, shape=(28, 28))
    nodes = [{"partition-id": 0, "data-dir": folder, "memory-budget": "1g"}]
    expected = figures(train("roomy", given, nodes=nodes))
    assert max(hungry.sizes) > 12
    hungry.sizes = set()
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2 * 24 * 7 * 4 * 28 * 28)
    assert figures(train("short", given, nodes=nodes)) == expected
    assert max(hungry.sizes) <= 12


@pytest.mark.slow
def test_evaluate_and_the_report_go_on_with_a_smaller_batch(hungry, fade):
    def outputs():
        status, printed = fade("evaluate", run, "--json", "--samples", 8, "--steps", 2)
        assert not status
        assert not fade("report", run)[0]
        page = (run / "report.html").read_text()
        return json.loads(printed), page[page.index("Images beside their adversarial") :]

    run = train("a", RUN)
    expected = outputs()
    hungry.most = 3
    assert outputs() == expected
    hungry.most = 0
    assert "even one image at a time" in fade("evaluate", run)[0]


@pytest.mark.parametrize(
    "changes",
    [{}, {"evaluate-beside": True}, {"strategy": "fedprophet", "evaluate-every": 2}],
    ids=["server", "beside", "fedprophet"],
)
def test_the_round_is_kept_when_not_one_image_fits(hungry, monkeypatch, changes):
    given = RUN | {"num-server-rounds": 2, "evaluate-every": 1} | changes
    with monkeypatch.context() as patch:
        patch.setattr(memory, "free_bytes", lambda device: 1000)
        with pytest.raises(FadeError, match="even one image at a time"):
            train("a", given)
    assert (summary("a")["status"], RunFolder("a").rounds_done()) == ("failed", 1)
    assert summary(train("a", given | {"resume": True}))["status"] == "finished"


def test_the_round_is_kept_whatever_its_validation_raises(hungry, monkeypatch):
    monkeypatch.setattr(Evaluator, "validation", lambda *given: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train("a", RUN)
    assert RunFolder("a").rounds_done() == 1


def test_the_linear_probe_goes_on_with_a_smaller_batch(hungry, monkeypatch):
    def network(*given):
        return nn.Sequential(nn.AvgPool2d(14), hungry.Hungry(), nn.Unflatten(1, (4, 1, 1)))

    monkeypatch.setattr(probe, "network", network)
    monkeypatch.setattr(probe, "MOST_LABELS", 60)
    experiment = RunExperiment(tiny({"strategy": "fedmkd", "evaluate-samples": 30}))
    evaluator = probe.ProbeEvaluator(experiment, None, RunFolder(Path.cwd()))
    expected = evaluator.validation(ArrayRecord())
    assert max(hungry.sizes) == 60
    hungry.most = 12
    assert evaluator.validation(ArrayRecord()) == expected
