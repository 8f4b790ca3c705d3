import copy

import pytest
import torch
from helpers import metrics, start_of, tiny, train
from safetensors.torch import load_file
from torch import nn

from fade_flower import FadeError, load_model
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.runs.trained import read_trained
from fade_flower.core.models.lora import adapt, merged

LORA = {"trainable": "lora", "lora-rank": 2}


def test_an_adapter_adds_b_times_a():
    layer = nn.Linear(2, 2, bias=False)
    adapt(layer, rank=1)
    tensors = {"weight": [[1.0, 0], [0, 1]], "lora_A": [[1.0, 2]], "lora_B": [[3.0], [4]]}
    layer.load_state_dict({name: torch.tensor(values) for name, values in tensors.items()})
    assert layer(torch.ones(2)).tolist() == [1 + 3 * 3, 1 + 4 * 3]
    assert {n: t.tolist() for n, t in merged(layer.state_dict()).items()} == {
        "weight": [[4, 6], [4, 9]]
    }


class ReadsItsWeight(nn.Conv2d):
    def forward(self, maps):
        return nn.functional.conv2d(maps, 2 * self.weight)


@pytest.mark.parametrize(
    ("plain", "shapes"),
    [
        (nn.Linear(6, 5), [(2, 3, 6)]),
        (nn.Conv2d(3, 5, 3, stride=2, padding=1, padding_mode="reflect"), [(2, 3, 6, 6)]),
        (ReadsItsWeight(3, 5, 3), [(2, 3, 6, 6)]),
        (nn.MultiheadAttention(4, 2), [(3, 2, 4)] * 3),
    ],
)
def test_an_adapter_starts_as_nothing_learns_and_merges(plain, shapes):
    inputs, adapted = [torch.rand(shape) for shape in shapes], copy.deepcopy(plain)
    adapt(adapted, rank=2)
    before = plain(*inputs)[0]
    torch.testing.assert_close(adapted(*inputs)[0], before)
    adapted.lora_B.data += torch.autograd.grad(adapted(*inputs)[0].sum(), adapted.lora_B)[0]
    plain.load_state_dict(merged(adapted.state_dict()))
    assert not torch.allclose(plain(*inputs)[0], before)
    torch.testing.assert_close(adapted(*inputs)[0], plain(*inputs)[0])


def test_lora_trains_only_adapters_norms_and_the_classifier():
    run, start = train("a", LORA | {"budgets": "full"}), start_of(LORA)
    ours = load_file(run / "model.safetensors")
    moved = {name.partition(".")[2] for name in ours if not ours[name].equal(start[name])}
    assert "conv.weight" not in moved
    assert {"conv.lora_A", "conv.lora_B", "norm.weight"} <= moved
    assert ours["conv2.conv.lora_A"].shape == (2, 8, 3, 3)
    classifier = [name for name in ours if name.startswith("fc2.")]
    assert not any("lora" in name or ours[name].equal(start[name]) for name in classifier)
    pixels = torch.rand(2, 1, 28, 28)
    architecture, tensors = read_trained(run)
    torch.testing.assert_close(
        architecture.backbone.original(tensors)(pixels), load_model(run)(pixels)
    )

    again = start_of({"start-weights": str(run)})
    torch.testing.assert_close(again["conv2.conv.weight"], merged(ours)["conv2.conv.weight"])
    assert not start_of(LORA | {"start-weights": str(run)})["conv2.conv.lora_B"].any()


def test_the_layers_before_the_named_one_keep_their_weights_and_statistics():
    settings = {"trainable": "from=conv3"}
    run, start = train("a", settings), start_of(settings)
    ours = load_file(run / "model.safetensors")
    moved = {name.partition(".")[0] for name in ours if not ours[name].equal(start[name])}
    assert moved == {"conv3", "conv4", "conv5", "fc1", "fc2"}
    assert [line["failed_clients"] for line in metrics(run)] == [[], []]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"trainable": "from=conv9"}, "trainable: the layer 'conv9' is unknown.*conv1, conv2"),
        ({"trainable": "from="}, "trainable: .*from=LAYER"),
        ({"trainable": "lroa"}, "trainable: "),
        ({"lora-rank": 0}, "lora-rank: "),
        ({"lora-rank": 4}, "lora-rank: it has no meaning"),
    ],
)
def test_a_wrong_choice_is_refused(settings, said):
    with pytest.raises(FadeError, match=said):
        RunExperiment(tiny(settings))
