"""`dataset` as a function or as Hugging Face's files, and `augment` as a function."""

import io
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from helpers import CPU, TINY, checkpoint, random_images, summary, train
from PIL import Image
from texts import of_text, rows
from torch.utils.data import TensorDataset, random_split

import fade_flower
from fade_flower import FadeError
from fade_flower.app.data.cache import SCANS
from fade_flower.app.data.loading import load_data
from fade_flower.app.runs.resuming import new_settings
from fade_flower.core.data.batches import batches
from fade_flower.core.data.images import Images

PIXELS, LABELS = random_images(60, (16, 16, 3)), np.arange(60) % 3
FLOATS = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
FEW = {"num-clients": 3, "clients-per-round": 3, "split": "iid"}


@pytest.fixture
def mine(monkeypatch):
    SCANS.clear()
    monkeypatch.setitem(sys.modules, "mine", module := ModuleType("mine"))
    return module


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    for name, value in {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}.items():
        monkeypatch.setenv(name, value)
    import datasets

    SCANS.clear()
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return datasets


def loaded(dataset="mine:load", given=FEW):
    SCANS.clear()
    return load_data(new_settings({"dataset": dataset} | given))


def pairs_in(*parts):
    return sorted(
        (p.tobytes(), y) for part in parts for p, y in zip(part.pixels(), part.labels, strict=True)
    )


def expected(chosen=slice(None)):
    return sorted(zip((each.tobytes() for each in PIXELS[chosen]), LABELS[chosen], strict=True))


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


FORMS = {
    "floats": lambda: TensorDataset(FLOATS, torch.from_numpy(LABELS)),
    "arrays": lambda: list(zip(PIXELS, LABELS, strict=True)),
    "PIL": lambda: [(Image.fromarray(p), int(y)) for p, y in zip(PIXELS, LABELS, strict=True)],
    "dicts": lambda: [{"Img": p, "Label": y, "id": 1} for p, y in zip(FLOATS, LABELS, strict=True)],
    "files": lambda: [(png(p), "abc"[y]) for p, y in zip(PIXELS, LABELS, strict=True)],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_item_gives_the_same_examples(mine, form):
    mine.load = FORMS[form]
    data = loaded()
    assert data.spec.shape == (3, 16, 16)
    assert pairs_in(data.train, data.validation, data.test) == expected()


def test_given_sets_are_kept_and_labels_keep_their_numbers(mine):
    class Named(list):
        classes = ("zebra", "ant", "moth", "unseen")

    items = FORMS["arrays"]()
    mine.load = lambda first: {
        "Train": Named(items[:first]),
        "val": items[first:50],
        "test": items[50:],
    }
    data = loaded(given=FEW | {"dataset-options": "first = 42"})
    assert data.spec.classes == Named.classes
    assert pairs_in(data.validation) == expected(slice(42, 50))
    assert pairs_in(data.test) == expected(slice(50, None))


def test_a_random_split_is_the_same_each_time_and_other_content_is_noticed(mine):
    pixels = FLOATS.clone()
    whole = TensorDataset(pixels, torch.from_numpy(LABELS))
    mine.load = lambda: dict(zip(("train", "test"), random_split(whole, [50, 10]), strict=True))
    first = loaded()
    assert loaded().fingerprint == first.fingerprint
    pixels[7] = 1 - pixels[7]
    assert loaded().fingerprint != first.fingerprint


def test_a_third_value_names_the_client(mine):
    mine.load = lambda: [(*item, f"site {at // 15}") for at, item in enumerate(FORMS["arrays"]())]
    data = loaded(given={})
    assert data.client_names == ("site 0", "site 1", "site 2", "site 3")
    assert set(pairs_in(data.shard(1))) <= set(expected(slice(15, 30)))


def test_a_node_that_gets_other_labels_than_the_server_refuses(mine):
    mine.load = FORMS["arrays"]
    spec = load_data(settings := new_settings({"dataset": "mine:load"} | FEW)).spec
    mine.load = lambda: [(pixels, 2 - label) for pixels, label in FORMS["arrays"]()]
    SCANS.clear()
    with pytest.raises(FadeError, match="other examples or labels in each process"):
        load_data(settings, spec)


def test_a_second_run_in_one_process_reads_an_edited_function():
    source = (
        "import torch\ndef load():\n    return [(torch.rand(1, 16, 16), n % 2) for n in range(60)]"
    )
    given = TINY | {"dataset": "edited:load", "num-server-rounds": 1, "budgets": "full"}
    Path("edited.py").write_text(source)
    assert summary(fade_flower.run(given, out="a"))["images"]["classes"] == ["0", "1"]
    Path("edited.py").write_text(source.replace("n % 2", "(n % 3)"))
    assert summary(fade_flower.run(given, out="b"))["images"]["classes"] == ["0", "1", "2"]


def with_classes(*classes):
    return type("Named", (list,), {"classes": classes})(FORMS["arrays"]())


class Flipping(list):
    def __getitem__(self, at):
        image, label = super().__getitem__(at)
        return (image[:, ::-1] if torch.rand(()) < 0.5 else image), label


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (lambda: Flipping(FORMS["arrays"]()), "move the random transforms into"),
        (lambda: TensorDataset(4 * FLOATS - 2, torch.from_numpy(LABELS)), "Take Normalize out"),
        (lambda: (FORMS["floats"](), FORMS["floats"]()), "must return a dict"),
        (lambda: {"learn": FORMS["floats"]()}, "has no 'train'"),
        (lambda: torch.utils.data.DataLoader(FORMS["floats"]()), "Give the loader's .dataset"),
        (lambda: [(p, [0, 1]) for p in PIXELS], r"the label of mine:load\['train'\]\[0\]"),
        (lambda: [(p, y - 1) for p, y in FORMS["arrays"]()], "run from -1 to 1"),
        (lambda: [("a.png", y) for y in LABELS], "holds text, not images"),
        (lambda: [(b"?", y) for y in LABELS], r"Cannot read the image mine:load\['train'\]\[0\]"),
        (lambda: [(p, 1) for p in PIXELS], "only one class"),
        (lambda: {"train": with_classes(*"abc"), "test": with_classes(*"acd")}, "other classes"),
        (lambda: 1 / 0, "cannot be loaded: ZeroDivisionError"),
    ],
)
def test_what_cannot_be_used_is_refused_with_the_cause(mine, load, message):
    mine.load = load
    with pytest.raises(FadeError, match=message):
        loaded()


@pytest.mark.slow
def test_parquet_files_train_with_a_column_as_the_split(datasets):
    names, writers = ["zebra", "ant", "moth"], [f"w{at // 20}" for at in range(60)]
    columns = {"scan": [{"bytes": png(p), "path": None} for p in PIXELS], "animal": LABELS}
    table = datasets.Dataset.from_dict(columns | {"writer_id": writers})
    table = table.cast_column("scan", datasets.Image())
    table = table.cast_column("animal", datasets.ClassLabel(names=names))
    Path("files").mkdir()
    table.to_parquet("files/train.parquet")
    table.select(range(5)).map(lambda _: {"animal": -1}).to_parquet("files/test.parquet")

    data = loaded("hf:files", {"client-column": "writer_id"})
    assert (data.spec.classes, data.client_names) == (tuple(names), ("w0", "w1", "w2"))
    assert pairs_in(data.train, data.validation, data.test) == expected()
    assert set(pairs_in(data.shard(2))) <= set(expected(slice(40, 60)))
    given = {k: v for k, v in TINY.items() if "client" not in k} | {"budgets": "full"}
    run = fade_flower.run(given, dataset="hf:files", client_column="writer_id", out="run")
    assert fade_flower.evaluate(run, steps=1).clean_accuracy == summary(run)["clean_accuracy"]
    with pytest.raises(FadeError, match=r"client-column: 'writer' is unknown.*writer_id"):
        loaded("hf:files", {"client-column": "writer"})


@pytest.mark.slow
def test_texts_come_from_a_saved_dataset_too(datasets):
    texts, labels = zip(*rows(), strict=True)
    datasets.Dataset.from_dict({"text": texts, "topic": labels}).save_to_disk("saved")
    as_table = of_text()
    table = load_data(new_settings(as_table))
    saved = loaded(
        "hf:saved",
        {k: v for k, v in as_table.items() if "data" not in k} | {"label-column": "topic"},
    )
    assert saved.spec == table.spec
    assert sorted(saved.test.store[saved.test.rows]) == sorted(table.test.store[table.test.rows])


@pytest.mark.parametrize("micro_batch", [0, 3])
def test_augment_changes_each_batch_by_the_seed(mine, micro_batch):
    mine.invert, mine.dim = lambda images: 1 - images, lambda images: images * np.random.rand()

    def drawn(augment, seed=0):
        how = {"augment": augment, "device": CPU, "steps": 2, "micro_batch": micro_batch}
        found = batches(Images.of(PIXELS, LABELS), 6, np.random.default_rng(seed), **how)
        return torch.cat([batch.inputs for batch in found])

    assert drawn("mine:invert").equal(1 - drawn(False))
    assert drawn("mine:dim").equal(drawn("mine:dim"))
    first, *_, last = drawn("mine:dim").sum((1, 2, 3)) / drawn(False).sum((1, 2, 3))
    assert abs(first - last) > 1e-3


def test_a_run_with_own_augmentation_is_the_same_on_any_nodes(mine, two_workers):
    mine.noise = lambda images: (images + torch.randn_like(images) / 9).clamp(0, 1)
    own = {"augment": "mine:noise", "num-server-rounds": 1}
    first, second = (checkpoint(train(f"run{nodes}", own, nodes=nodes)) for nodes in (1, 2))
    assert first == second != checkpoint(train("plain", {"num-server-rounds": 1}))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[..., 1:], "must return a tensor of the shape"),
        (lambda x: 4 * x - 2, "Take Normalize out"),
        (lambda x: x.nothing, "fails on a batch: AttributeError"),
    ],
)
def test_a_wrong_augmentation_is_refused_before_a_run_begins(mine, function, message):
    mine.change = function
    with pytest.raises(FadeError, match=f"augment: .*{message}"):
        fade_flower.run(TINY, augment="mine:change", out="run")
    assert not Path("run").exists()
