import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import train

from fade_flower import FadeError, load_model
from fade_flower.runs.export import export
from fade_flower.runs.folder import RunFolder

WITHOUT_US = """
import sys
sys.modules["fade_flower"] = None
import torch
pixels = torch.load("pixels.pt")
torch.save([{load}(batch) for batch in (pixels, pixels[:1])], "logits.pt")
"""


@pytest.mark.slow
def test_a_loaded_model_is_in_eval_mode(learnt_run):
    assert not any(module.training for module in load_model(learnt_run).modules())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.pt2", "model.pt"])
def test_plain_pytorch_loads_the_export(learnt_run, name):
    pixels = torch.rand(5, 1, 28, 28)
    torch.save(pixels, "pixels.pt")
    load = export(RunFolder(learnt_run), Path(name))
    subprocess.run([sys.executable, "-c", WITHOUT_US.format(load=load)], check=True)
    expected = load_model(learnt_run)(pixels)
    torch.testing.assert_close(torch.load("logits.pt"), [expected, expected[:1]])


@pytest.mark.slow
def test_onnx_runtime_gives_the_same_logits(learnt_run):
    import onnxruntime

    export(RunFolder(learnt_run), Path("out/model.onnx"))
    pixels = torch.rand(5, 1, 28, 28)
    [logits] = onnxruntime.InferenceSession("out/model.onnx").run(
        ["logits"], {"pixels": pixels.numpy()}
    )
    torch.testing.assert_close(
        torch.tensor(logits), load_model(learnt_run)(pixels), rtol=0, atol=1e-4
    )


def test_nothing_is_overwritten(learnt_run):
    Path("mine.pt2").write_text("mine")
    with pytest.raises(FadeError, match="never overwritten"):
        export(RunFolder(learnt_run), Path("mine.pt2"))
    assert Path("mine.pt2").read_text() == "mine"


def run_with(layer, script):
    script(lambda call, name, tensor: tensor)
    Path("mine.py").write_text(
        "import torch\nfrom torch import nn\n"
        "class Odd(nn.Module):\n    def forward(self, x): return torch.cummax(x, 2).values\n"
        "def build():\n"
        f"    return [nn.Conv2d(1, 2, 3, (4, 3)), {layer}, nn.Flatten(), nn.LazyLinear(10)]"
    )
    return RunFolder(train("run", {"model": "mine:build", "budgets": "full"}))


@pytest.mark.slow
def test_an_uneven_adaptive_pool_goes_to_onnx(script):
    import onnxruntime

    pools = "nn.AdaptiveMaxPool2d((3, 4)), nn.Flatten(2), nn.AdaptiveMaxPool1d(5)"
    export(run_with(pools, script), Path("model.onnx"))
    pixels = torch.rand(5, 1, 28, 28)
    [logits] = onnxruntime.InferenceSession("model.onnx").run(None, {"pixels": pixels.numpy()})
    torch.testing.assert_close(torch.tensor(logits), load_model("run")(pixels))


@pytest.mark.slow
def test_a_failed_export_names_the_operator_and_leaves_nothing(script):
    with pytest.raises(FadeError, match=r"as \.onnx: it fails at the operator aten\.cummax"):
        export(run_with("Odd()", script), Path("out/model.onnx"))
    assert not Path("out").exists()
