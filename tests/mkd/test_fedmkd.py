"""FedMKD: its losses by hand, its data, and that training reads no labels."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    checkpoint,
    metrics,
    random_images,
    save_image,
    summary,
    tiny,
    train,
    weights,
    write_tree,
)
from scipy.optimize import brentq
from torch import nn

from fade_flower.app.data.loading import load_data
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.architecture import Architecture
from fade_flower.core.training.recipe import RoundRecipe
from fade_flower.errors import FadeError
from fade_flower.federation.node.client_store import ClientStore
from fade_flower.methods.mkd import byol, distillation
from fade_flower.methods.mkd.probe import fitted
from fade_flower.methods.mkd.rescaling import rescale
from fade_flower.methods.mkd.views import view

MKD = {"strategy": "fedmkd", "num-clients": 2, "clients-per-round": 2, "split": "iid"}
MKD |= {"budgets": "50%:full, 50%:2-modules", "dataset": "folder", "batch-size": 16}


def arrays(name, **labels):
    np.savez(name, x=random_images(60, (28, 28, 1)), **labels)
    return MKD | {"data-dir": f"{name}.npz"}


def test_attention_and_the_mean_by_hand():
    # The scores are 2 log 3 / sqrt(4) and 0, so the weights are 3/4 and 1/4.
    student = torch.tensor([[2 * math.log(3), 0, 0, 0]])
    teachers = torch.eye(4)[None, :2]
    for attention, expected in ((True, [0.75, 0.25, 0, 0]), (False, [0.5, 0.5, 0, 0])):
        found = distillation.integrated(student, teachers, attention=attention)
        assert found[0].tolist() == pytest.approx(expected)


def test_the_contrastive_loss_by_hand():
    # The two images have a cosine of 0.6. With their anchors they have 1 and 0.8.
    own, anchors = torch.tensor([[2.0, 0], [3, 4]]), torch.tensor([[5.0, 0], [0, 1]])
    expected = (math.log(1 + math.exp(6 - 10)) + math.log(1 + math.exp(6 - 8))) / 2
    assert distillation.contrastive_loss(own, anchors).item() == pytest.approx(expected, rel=1e-5)


def test_a_step_of_byol_by_hand():
    online, target = (nn.Linear(1, 2, bias=False) for _ in range(2))
    online.weight.data, target.weight.data = torch.tensor([[1.0], [0]]), torch.tensor([[0.0], [1]])
    recipe = RoundRecipe(None, learning_rate=0.1, momentum=0, weight_decay=0, head_decay=None)
    loss = byol.train(online, nn.Identity(), target, [(torch.ones(1, 1),) * 2], recipe, seed=0)
    # At right angles the loss is 2, and each of the two views pulls by 2 towards the target.
    assert loss == pytest.approx(2)
    assert online.weight.flatten().tolist() == pytest.approx([1, 0.4])
    assert target.weight.flatten().tolist() == pytest.approx([0.01, 0.994])


@pytest.mark.parametrize(
    ("model", "norm"), [("cnn7-small", "batch"), ("cnn7-small", "group"), ("resnet18", "batch")]
)
def test_grown_weights_return_to_a_fresh_size_and_the_features_stay(model, norm):
    encoder = Architecture(model, DataSpec((3, 16, 16), ("a", "b")), norm).build()[:-1]
    mixers = [each.weight for each in encoder.modules() if isinstance(each, nn.Conv2d | nn.Linear)]
    fresh, pixels = [weight.norm().item() for weight in mixers], torch.rand(8, 3, 16, 16)
    for weight in mixers:
        weight.data.mul_(5)
    encoder(pixels)  # Gives BatchNorm statistics to rescale.
    before = encoder.eval()(pixels)

    rescale(encoder)

    assert [weight.norm().item() for weight in mixers] == pytest.approx(fresh, rel=0.1)
    after = encoder(pixels)
    assert (after / after.norm() - before / before.norm()).norm() < 0.01


def test_the_probe_is_logistic_regression():
    # With weights of +w and -w, the loss is 2 log(1 + exp(-2w)) + w^2.
    weight = brentq(lambda w: w - 2 / (1 + math.exp(2 * w)), 0, 1)
    linear = fitted(torch.tensor([[1.0], [-1]]), torch.tensor([0, 1]), classes=2)
    assert linear.weight.flatten().tolist() == pytest.approx([weight, -weight], abs=1e-3)


@pytest.mark.parametrize("channels", [1, 3])
def test_each_image_gets_a_view_of_its_own(channels):
    pixels = torch.rand(1, channels, 9, 12, generator=torch.Generator().manual_seed(0))
    views = view(pixels.expand(50, -1, -1, -1), np.random.default_rng(0))
    assert views.shape == (50, channels, 9, 12)
    assert 0 <= views.min() < views.max() <= 1
    assert len(views.flatten(1).unique(dim=0)) == 50


@pytest.mark.slow
def test_labels_that_are_shuffled_or_missing_give_the_same_encoder():
    labels = np.arange(60) % 3
    given = arrays("a", y=labels), arrays("b", y=np.random.default_rng(0).permutation(labels))
    plain, shuffled = (train(str(place), each) for place, each in enumerate(given))
    assert checkpoint(plain) == checkpoint(shuffled)
    assert {summary(plain)[k] for k in ("probe_accuracy", "untrained_probe_accuracy")} <= {
        hits / 4 for hits in range(5)
    }
    bare = train("bare", arrays("c") | {"report": True})
    assert summary(bare)["probe_accuracy"] is None
    assert all(
        weights(plain)[name].equal(t) for name, t in weights(bare).items() if "conv" in name[:4]
    )


@pytest.mark.slow
def test_each_encoder_follows_its_budget_and_the_servers_starts_fade(fade):
    given = arrays("images", y=np.arange(60) % 3) | {"budgets": "50%:4MiB, 50%:1GiB"}
    run = train("run", given)
    line, tensors = metrics(run)[0], weights(run)
    sizes = [len(t) for name, t in tensors.items() if "aligned" in name and "conv5.conv" in name]
    assert min(sizes) < max(sizes) == 64
    assert all(a <= b for a, b in zip(line["memory_bytes"], line["budget_bytes"], strict=True))
    assert "no classifier to attack" in fade("evaluate", run)[0]

    later = given | {"strategy": "fade", "start-weights": "run", "learning-rate": 1e-9}
    started = weights(train("later", later))
    name = "conv5.conv.weight"
    torch.testing.assert_close(started[name], tensors[f"server@model/{name}"])
    assert started[name].norm() < tensors[name].norm()


def test_the_public_set_is_nobody_elses():
    data = load_data(tiny(arrays("images") | {"hold-out": "position"}))
    sets = [data.public, data.test, data.validation, data.shard(0), data.shard(1)]
    assert sorted(np.concatenate([each.rows for each in sets])) == list(range(60))
    assert len(data.public) == 10  # A fifth of 60 - 6 - 5.


@pytest.mark.parametrize("place", ["", "train/", "Unlabeled/2025/"])
def test_a_folder_of_unlabelled_images_is_read(place):
    if "/20" in place:
        write_tree("images/train", count=5)
    for number, pixels in enumerate(random_images(30)):
        save_image(pixels, f"images/{place}{number}.png")
    data = load_data(tiny(MKD | {"data-dir": "images"}))
    assert len(data.train.store) == (45 if "/20" in place else 30)
    assert data.spec.classes == (("ant", "bee", "cat") if "/20" in place else ("unlabelled",))


@pytest.mark.slow
def test_devices_bring_unlabelled_images_of_their_own():
    for number, pixels in enumerate(random_images(20)):
        save_image(pixels, f"device-{number % 2}/{number}.png")
    nodes = [{"partition-id": n, "data-dir": f"device-{n}", "state-dir": "state"} for n in (0, 1)]
    run = train("run", MKD | {"data-dir": write_tree("public"), "budgets": "full"}, nodes=nodes)
    assert metrics(run)[1]["clients"] == [0, 1]
    assert len(list(Path("state").glob("*/*/round-2.safetensors"))) == 2


@pytest.mark.slow
def test_a_device_whose_budget_falls_never_loads_its_wider_encoder(monkeypatch):
    loaded, load = [], ClientStore.load
    monkeypatch.setattr(ClientStore, "load", lambda *call: loaded.append(call[1:]) or load(*call))
    given = arrays("images") | {"budgets": "full", "resume": True}
    for rounds, budgets in ((1, ("1GiB", "1GiB")), (2, ("4MiB", "1GiB"))):
        nodes = [
            {"partition-id": client, "state-dir": "state", "memory-budget": budget}
            for client, budget in enumerate(budgets)
        ]
        run = train("run", given | {"num-server-rounds": rounds}, nodes=nodes)
    assert sorted(loaded[2:]) == [(0, 0), (1, 1)]
    assert len({name.split("/")[2] for name in weights(run) if "aligned/0/" in name}) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data-dir": ""}, "needs public images on the server"),
        ({"aggregation": "fednova"}, "it averages no weights"),
        ({"strategy-options": "teachers = 'vote'"}, "teachers: Input should be"),
    ],
)
def test_what_makes_no_sense_is_refused(changes, message):
    with pytest.raises(FadeError, match=message):
        train("run", arrays("images") | changes)
