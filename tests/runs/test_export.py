import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
import torch
from helpers import ROOT, summary, train

from fade_flower import FadeError, load_model
from fade_flower.app.runs.export import export
from fade_flower.app.runs.folder import RunFolder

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
    load = export(RunFolder(learnt_run), Path(name)).code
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


@pytest.fixture
def released_run():
    return RunFolder(shutil.copytree(ROOT / "tests/runs/format-1", "run"))


def carried_by(path):
    import onnx

    found = {"classes": "", "preprocessing": ""}
    match Path(path).suffix:
        case ".pt":
            torch.jit.load(path, _extra_files=found)
        case ".pt2":
            torch.export.load(path, extra_files=found)
        case ".onnx":
            found = {each.key: each.value for each in onnx.load(path).metadata_props}
        case ".safetensors":
            found = safetensors.safe_open(path, "pt").metadata()
    return json.loads(found["classes"]), json.loads(found["preprocessing"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.pt", "a.pt2", "a.onnx", "a.safetensors"])
def test_every_file_carries_its_classes_and_preprocessing(released_run, fade, name):
    status, printed = fade("export", "run", name)
    assert status == 0
    assert "pixels in [0, 1]" in printed
    assert repr(name) in printed.splitlines()[-1]
    classes, steps = carried_by(name)
    assert classes == summary("run")["images"]["classes"]
    assert all(step in printed for step in steps["steps"])
    assert "EXIF" in "".join(steps.pop("steps"))
    assert steps == {
        "channels": 1,
        "height": 28,
        "width": 28,
        "decoder": "standard",
        "crop": "center",
        "interpolation": "bicubic",
        "pixel_range": [0, 1],
        "channel_order": "RGB",
        "mean": [0.3],
        "std": [0.35],
        "includes_resize": False,
        "includes_normalization": True,
    }


def test_an_encoder_names_no_classes(released_run, log):
    settings = released_run.read_settings().model_copy(update={"strategy": "fedmkd"})
    released_run.write_settings(settings)
    export(released_run, "a.safetensors")
    assert carried_by("a.safetensors")[0] == []
    assert "Its last layer is untrained" in log.text


@pytest.mark.parametrize("target", ["full/", "file/", "link.safetensors", "link.safetensors/"])
def test_no_folder_or_link_is_overwritten(released_run, fade, target):
    Path("full").mkdir()
    Path("full/config.json").touch()
    Path("file").touch()
    Path("link.safetensors").symlink_to("nowhere")
    assert "never overwritten" in fade("export", "run", target)[0]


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
