"""Tables of texts, and the settings for them."""

import json
import re
from pathlib import Path

import pytest
from helpers import ROOT, tiny
from texts import rows, write_table

from fade_flower import FadeError
from fade_flower.app.data.loading import load_data
from fade_flower.app.runs.resuming import new_settings

GIVEN = {"model": "hf:owner/bert", "dataset": "table", "num-clients": 4, "split": "iid"}
ODD = ["", 'he said "no", twice', "two\nlines", "карта 卡 بطاقة", "👩\u200d👧", "=1+1", "Total"]
LINES = [*rows(30), *((text, "card") for text in ODD)]


def load(path, **more):
    return load_data(tiny(GIVEN | {"data-dir": str(path)} | more))


def contents(data):
    return [
        [(text, data.spec.classes[label]) for text, label in zip(p.texts(), p.labels, strict=True)]
        for p in (data.train, data.validation, data.test)
    ]


def test_odd_texts_are_ordinary_and_json_lines_equal_csv():
    table = load(write_table("a.csv", LINES, ("Utterance", "category")))
    objects = (json.dumps({"label": label, "text": text}) for text, label in reversed(LINES))
    Path("b.jsonl").write_bytes("\ufeff".encode() + "\r\n".join(objects).encode())
    assert sorted(row for part in contents(table) for row in part) == sorted(LINES)
    assert contents(load("b.jsonl")) == contents(table)
    assert load("b.jsonl").fingerprint == table.fingerprint


def test_a_class_that_only_the_test_set_has_is_named_with_its_file_and_line():
    Path("train.csv").write_text("text,label\na,0\nb,1\n")
    Path("test.csv").write_text("text,label\nc,0\nd,-1\n")
    with pytest.raises(FadeError, match=r"test\.csv has .* '-1' from line 3 on, .* train on\.$"):
        load(".")


def test_invisible_marks_stay_in_a_text_but_do_not_change_the_data():
    plain = load(write_table("a.csv", LINES))
    marked = load(write_table("b.csv", [(f"\u200f{text}", label) for text, label in LINES]))
    assert marked.fingerprint == plain.fingerprint
    assert marked.train.texts() == [f"\u200f{text}" for text in plain.train.texts()]


def test_a_client_column_gives_the_clients():
    lines = [(*row, f"site {at % 2}") for at, row in enumerate(rows(40))]
    path = write_table("a.csv", lines, ("text", "label", "client"))
    settings = new_settings({"model": GIVEN["model"], "dataset": "table", "data-dir": path})
    assert load_data(settings).client_names == ("site 0", "site 1")


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.csv", "said;why\nhi;card\na, b, c;card\n", "Line 1 has 'said', 'why'"),
        ("a.csv", "words,label\nx,y\n", "text-column: .* has no column 'text'"),
        ("a.csv", "text,label\nx,y\nz,\n", "line 3 of a.csv: 'z' has no label"),
        ("a.csv", "text,label\nx,y\nz,y\n", "has only the class 'y'"),
        ("a.jsonl", '{"text": "x", "label": "y"}\n{"text"\n', "line 2 of .* cannot be read"),
        ("a.jsonl", '{"text": ["x"], "label": "y"}\n', "is a list or an object"),
        ("a.jsonl", '{"text": "\\ud83d", "label": "y"}\n', "half of an emoji"),
    ],
)
def test_a_bad_table_is_refused(name, content, reason):
    Path(name).write_text(content)
    with pytest.raises(FadeError, match=reason):
        load(name)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"dataset": "cifar10"}, "text comes from a table"),
        ({"image-size": 32}, "image-size: it has no meaning for text"),
        ({"model": "cnn7", "text-column": "a"}, "text needs an encoder"),
        ({"model": "cnn7", "text-length": 9}, "text-length: it needs a model for text"),
        ({"threat": "linf", "epsilon": 0.6}, "at most 0.5"),
    ],
)
def test_settings_that_do_not_suit_the_modality_are_refused(changes, reason):
    with pytest.raises(FadeError, match=reason):
        tiny(GIVEN | changes)


def test_below_the_app_only_the_task_knows_of_it():
    package = ROOT / "fade_flower"
    own = {*package.glob("methods/text/*.py"), package / "federation/settings/tasks.py"}
    others = {*package.rglob("*.py")} - {*package.glob("app/**/*.py")} - own
    words = re.compile(r"tokeni[sz]er|methods\.text|text[-_](column|length)|modality ==", re.I)
    assert [path for path in others if words.search(path.read_text())] == []
