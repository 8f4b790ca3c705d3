"""A user's own nn.Module, held to what its own forward computes."""

import copy
import sys
from pathlib import Path

import pytest
import torch
from helpers import checkpoint, metrics, summary, tiny, train, weights

from fade_flower import FadeError, load_model
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.models import blueprint
from fade_flower.core.models.architecture import Span, assemble
from fade_flower.core.models.narrowing import Width
from fade_flower.core.partition import features
from fade_flower.core.seeds import seeded_torch
from fade_flower.core.training.memory_plan import MemoryPlan

PREAMBLE = """
import random
import torch
import torch.nn.functional as F
from torch import nn

GLOBAL = torch.ones(28)

class Net(nn.Module):
    def __init__(self, channels, classes, width=4):
        super().__init__()
        self.a = nn.Conv2d(channels, width, 3, stride=4)
        self.norm = nn.BatchNorm2d(width)
        self.b, self.c, self.d = (nn.Conv2d(width, width, 3, padding=1) for _ in range(3))
        self.relu = nn.ReLU(inplace=True)
        self.fc = nn.Linear(width, classes)
        self.more()
    def more(self):
        pass
    def logits(self, x):
        return self.fc(x.mean((2, 3)))
"""
MINE = {"model": "mine:Mine"}
LIKE_THE_OTHERS = "self.e = nn.Conv2d(4, 4, 3, padding=1)"

# Each has the body of a forward, the layers that it makes, and perhaps more for the constructor.
MODELS = {
    "a skip over two layers": (
        "x = self.relu(self.norm(self.a(x))); x = x + self.c(self.relu(self.b(x)))\n"
        "return self.logits(self.d(x))",
        "a b d fc",
    ),
    "a skip to the end": (
        "x = self.a(x); y = self.d(self.c(self.b(self.norm(x)))); return self.logits(x * y)",
        "a b fc",
    ),
    "a module that is used twice": (
        "return self.logits(self.d(self.b(self.c(self.b(self.norm(self.a(x)))))))",
        "a b d fc",
    ),
    "the batch's size and the device": (
        "n = x.shape[0]; x = self.b(self.a(x)).view(n * 4, -1)\n"
        "x = x + torch.arange(49, device=x.device)\n"
        "return self.logits(self.c(x.view(n, 4, 7, 7)) + torch.tensor([1.0]))",
        "a b c fc",
    ),
    "steps that follow the mode": (
        "x = F.dropout(self.norm(self.a(x)), 0.5, self.training)\n"
        "if self.training: x = x + torch.randn_like(x)\n"
        "return self.logits(self.b(x))",
        "a b fc",
    ),
    "steps that overwrite their input": (
        "x = self.a(x.mul_(2)); x += self.b(x.sigmoid()); x[:, 0] = 0; return self.logits(x)",
        "a b fc",
    ),
    "a mask that many layers use": (
        "mask = torch.ones(7, 7).tril(); mask[3] = 2\n"
        "x = self.b(self.a(x) * mask) * self.gain\n"
        "return self.logits(self.c(x) * mask * self.gain)",
        "a b c fc",
        "self.gain = torch.linspace(1, 2, 7); self.rates = [r.item() for r in self.gain]",
    ),
    "statistics that average all batches": (
        "return self.logits(self.b(self.norm(self.a(x))))",
        "a b fc",
        "self.norm.momentum = None",
    ),
    "bare weights, and logits in a dict": (
        "x = self.a(x).flatten(2).mT; x = torch.cat([self.token.expand(len(x), -1, -1), x], 1)\n"
        "return {'logits': self.fc(F.linear(x, self.mix)[..., 1:, :].mean(1))}",
        "a mix fc",
        "self.token, self.mix = nn.Parameter(torch.ones(1, 1, 4)), nn.Parameter(torch.rand(4, 4))",
    ),
    "tokens that come before the batch": (
        "x = self.a(x).flatten(2).permute(2, 0, 1); x = self.attend(x, x, x)[0]\n"
        "return self.fc(self.lazy(x[0]))",
        "a attend lazy fc",
        "self.attend, self.lazy = nn.MultiheadAttention(4, 2), nn.LazyLinear(4)",
    ),
}


def write(forward, more="pass"):
    body = forward.replace("\n", "\n        ")
    Path("mine.py").write_text(
        f"{PREAMBLE}\nclass Mine(Net):\n    def more(self):\n        {more}\n"
        f"    def forward(self, x):\n        {body}\n"
    )


@pytest.mark.parametrize("case", MODELS)
def test_layers_give_the_logits_gradients_and_statistics_of_the_whole(case):
    forward, names, *more = MODELS[case]
    write(forward, *more)
    architecture = RunExperiment(tiny(MINE | {"budgets": "full"})).architecture
    assert [layer.name for layer in architecture.layers] == names.split()
    from mine import Mine

    whole, tensors = Mine(1, 10), architecture.build().state_dict()
    whole.load_state_dict(tensors)
    layers = torch.nn.Sequential(*(assemble([part], tensors) for part in architecture.layers))
    for training, batch in ((False, 1), (True, 5), (False, 3)):
        pixels, results = torch.rand(batch, 1, 28, 28, requires_grad=True), []
        for model in (layers, whole):
            with seeded_torch(0):
                logits = model.train(training)(pixels.clone())
            logits = logits["logits"] if isinstance(logits, dict) else logits
            results.append((logits, torch.autograd.grad(logits.square().sum(), pixels)))
        torch.testing.assert_close(*results)
    torch.testing.assert_close(dict(tensors), dict(whole.state_dict()))


@pytest.mark.parametrize(
    ("forward", "said"),
    [
        ("return self.logits(self.a(x) if x.sum() > 0 else self.a(-x))", "reads a tensor's values"),
        ("return self.logits(self.b(self.b(x)))", "b fails on 1x28x28 inputs"),
        ("return self.logits(self.a(x * GLOBAL))", "neither a parameter nor a buffer"),
        ("return self.logits(self.a(x)), x", "gives a tuple, not one tensor"),
        ("return self.logits(self.a(x)).softmax(1)", "ends in a Softmax"),
        ("return self.logits(self.a(x) * random.random())", "Python's or NumPy's random"),
        ("with torch.no_grad(): x = self.a(x)\nreturn self.logits(x)", "turns gradients off"),
        ("return self.logits(self.b(self.a(x) / (len(x) + 1)))", "in eval mode at the input of b"),
        ("self.n = self.n + self.training; return self.logits(self.a(x))", "in training at n"),
        ("return self.logits(self.a(x) * self.noise)", "noise is random or learnt"),
        ("return x.flatten(1)[:, :10]", "no convolution or linear layer"),
    ],
)
def test_a_model_that_would_differ_once_cut_is_refused_before_training(forward, said):
    write(
        forward,
        "self.register_buffer('n', torch.zeros(1)); self.noise = torch.rand(1)"
        if "noise" in forward
        else "self.register_buffer('n', torch.zeros(1))",
    )
    with pytest.raises(FadeError, match=said):
        RunExperiment(tiny(MINE | {"budgets": "full"})).start_tensors()


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("self.fc = nn.LazyConv3d(2, 1)", "fails on 1x28x28 inputs"),
        ("self.b = torch.jit.script(self.b)", "ScriptModule"),
        ("self.c.weight = self.b.weight", r"share weights, .\.weight"),
    ],
)
def test_unusable_submodules_are_refused(more, said):
    write("return self.logits(self.c(self.b(self.a(x))))", more)
    with pytest.raises(FadeError, match=said):
        RunExperiment(tiny(MINE | {"budgets": "full"}))


def test_a_run_that_was_refused_resumes_with_the_mended_model():
    write("return self.logits(self.b(self.a(x) / (len(x) + 1)))")
    settings = MINE | {"budgets": "full", "num-server-rounds": 1}
    with pytest.raises(FadeError, match="differs"):
        train("a", settings)
    write("return self.logits(self.b(self.a(x)))")
    del sys.modules["mine"]
    assert summary(train("a", settings | {"resume": True}))["status"] == "finished"


@pytest.mark.slow
def test_only_the_server_records_and_any_nodes_train_the_same_model(monkeypatch):
    write(MODELS["steps that follow the mode"][0])
    cuts, cut = [], blueprint.cut
    monkeypatch.setattr(blueprint, "cut", lambda *given: cuts.append(given) or cut(*given))
    wider = MINE | {"model-options": "width = 6"}
    first, second = train("a", wider, nodes=1), train("b", wider, nodes=3)
    assert checkpoint(first) == checkpoint(second)
    assert [line["failed_clients"] for line in metrics(first)] == [[], []]
    model = load_model(first)
    assert len(cuts) == 2
    assert model.b.weight.shape == (6, 6, 3, 3)
    assert torch.equal(model.b.weight, weights(first)["b.weight"])
    assert not torch.equal(model.b.weight, RunExperiment(tiny(wider)).start_tensors()["b.weight"])


def test_a_blueprint_cannot_name_code_to_run():
    write(MODELS["a skip to the end"][0])
    written = RunExperiment(tiny(MINE)).architecture.blueprint
    assert "torch.Tensor.mean" in written
    for name in ("torch.save", "torch.load", "os.system"):
        with pytest.raises(FadeError, match="none of torch's functions"):
            blueprint.Blueprint.read(written.replace("torch.Tensor.mean", name))


def test_a_cut_model_is_copied_traced_and_exported_like_any_other():
    forward, _, more = MODELS["bare weights, and logits in a dict"]
    write(forward, more)
    model = RunExperiment(tiny(MINE)).architecture.build().eval()
    example, pixels = (torch.rand(2, 1, 28, 28),), torch.rand(5, 1, 28, 28)
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(model, example, dynamic_shapes=any_batch, strict=False)
    for other in (copy.deepcopy(model), torch.jit.trace(model, example), exported.module()):
        torch.testing.assert_close(other(pixels), model(pixels))


@pytest.mark.slow
def test_constants_follow_the_weights_to_a_gpu_and_into_its_graphs(any_gpu):
    forward, _, more = MODELS["a mask that many layers use"]
    write(forward, more)
    run = train("a", MINE | {"device": "cuda", "compile": False, "num-server-rounds": 1})
    assert metrics(run)[0]["failed_clients"] == []
    assert "cuda-graph" in summary(run)["training_paths"]


def test_layers_that_do_the_same_work_are_traced_once_and_cost_what_they_did(monkeypatch):
    write("return self.logits(self.e(self.d(self.c(self.b(self.a(x))).relu())))", LIKE_THE_OTHERS)

    def costs():
        experiment, sliced = (
            RunExperiment(tiny(MINE | {"budgets": "full"})),
            MemoryPlan(sliced=True),
        )
        each = [experiment.costs.memory(Span(at, at + 1), sliced) for at in range(6)]
        return each, len({each.work for each in experiment.costs.features[2:5]})

    shared, kinds = costs()
    monkeypatch.setattr(features, "_kinds", lambda layer: layer.name)
    assert (kinds, costs()) == (2, (shared, 3))


@pytest.mark.parametrize(
    ("case", "said"),
    [("bare weights, and logits in a dict", "token is a tensor"), ("", "joins tensors")],
)
def test_channels_that_cannot_be_sliced_are_refused(case, said):
    joins = "x = self.d(self.c(self.norm(self.a(x))))\n"
    joins += "return self.logits(self.b(torch.cat([x[:, 2:], x[:, :2]], 1)))"
    write(*MODELS.get(case, [joins])[::2])
    with pytest.raises(FadeError, match=said):
        RunExperiment(tiny(MINE | {"budgets": "full"})).architecture.narrowed(Width(0.5))
