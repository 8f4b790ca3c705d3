import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w
import torch
from helpers import ROOT, all_in, metrics, start_of, tiny, train, weights

from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.serving.preparing import prepared
from fade_flower.core.models.architecture import assemble
from fade_flower.core.models.narrowing import Width
from fade_flower.methods import heterofl

BIAS = "fc1.linear.bias"  # 64 units, of which a quarter is 16.
PAIR = all_in(2, budgets="50%:full, 50%:2-modules")


@pytest.fixture
def quarter(monkeypatch, script):
    """A whole client adds 1 to all that it holds, and a small one 3, to a quarter."""
    monkeypatch.setattr(heterofl, "SHARES", [1.0, 0.25])
    script(lambda call, name, tensor: tensor + (1 if call.job.width.share == 1 else 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("heterofl", [4] * 16 + [2] * 48), ("fedrolex", [3] + [4] * 15 + [3] + [2] * 47)],
)
def test_each_weight_is_averaged_over_those_who_held_it(quarter, strategy, expected):
    after, before = weights(train("a", PAIR | {"strategy": strategy})), start_of()
    assert (after[BIAS] - before[BIAS]).tolist() == pytest.approx(expected, abs=1e-5)
    logits = after["fc2.linear.weight"] - before["fc2.linear.weight"]
    assert logits.flatten().tolist() == pytest.approx(expected * 10, abs=1e-5)


@pytest.mark.parametrize("strategy", ["heterofl", "fedrolex"])
def test_gradients_are_clipped_to_1_unless_the_user_or_an_earlier_run_says_otherwise(strategy):
    assert tiny({"strategy": strategy}).gradient_clip == 1
    assert tiny({"strategy": strategy, "gradient-clip": 0}).gradient_clip == 0
    config = shutil.copytree(ROOT / "tests/runs/format-1", Path("early")) / "config.toml"
    early = tomllib.loads(config.read_text()) | {"strategy": strategy, "norm-sharing": "measured"}
    config.write_text(tomli_w.dumps(early))
    assert "gradient-clip" not in early
    assert RunFolder("early").read_settings().gradient_clip == 0


@pytest.mark.slow
def test_what_nobody_held_stays_under_fedrolex_and_is_off_under_heterofl(quarter):
    small, before = PAIR | {"budgets": "2-modules"}, start_of()[BIAS]
    rolled = weights(train("a", small | {"strategy": "fedrolex"}))[BIAS] - before
    assert rolled.tolist() == pytest.approx([3] + [6] * 15 + [3] + [0] * 47, abs=1e-5)
    fixed = weights(train("b", small | {"strategy": "heterofl"}))[BIAS]
    torch.testing.assert_close(fixed, torch.cat([before[:16] + 6, torch.zeros(48)]))


@pytest.mark.slow
@pytest.mark.parametrize("server_round", [1, 8, 62])
@pytest.mark.parametrize(("model", "norm"), [("cnn7-small", "none"), ("resnet18", "batch")])
def test_a_slice_is_the_whole_model_with_the_other_channels_off(model, norm, server_round):
    given = {"strategy": "fedrolex", "model": model, "norm": norm, "budgets": "full"}
    experiment = RunExperiment(tiny(given))
    strategy, tensors, width = prepared(experiment), experiment.start_tensors(), Width(0.25)
    torch.manual_seed(0)
    tensors |= {n: torch.rand_like(t) for n, t in tensors.items() if "norm" in n and t.ndim}
    part, masked = {}, dict(tensors)
    for name, at in strategy.windows(width, server_round):
        part[name] = tensors[name][at]
        # The scaler makes up for the missing inputs, where no BatchNorm follows to do it.
        is_scaled = part[name].ndim == 2 or (norm == "none" and part[name].ndim == 4)
        if name.endswith(("weight", "bias")):
            masked[name] = torch.zeros_like(tensors[name])
            masked[name][at] = part[name] * (4 if is_scaled and "conv1" not in name else 1)
    pixels, architecture = torch.rand(2, 1, 28, 28), experiment.architecture
    narrow = assemble(architecture.narrowed(width).layers, part).eval()(pixels)
    whole = assemble(architecture.layers, masked).eval()(pixels)
    torch.testing.assert_close(narrow, whole, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["heterofl", "fedrolex", "fedprophet", "fade"])
def test_the_rivals_keep_to_the_same_bytes(strategy):
    given = {"strategy": strategy, "budgets": "4MiB", "batch-size": 50, "num-server-rounds": 4}
    given |= {"clients-per-round": 1}
    for line in metrics(train("a", given)):
        assert set(line["budget_bytes"]) == {4 * 2**20}
        assert 2**20 < max(line["memory_bytes"]) <= 4 * 2**20
