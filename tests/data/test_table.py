"""A table gives what the same images in folders give, however a spreadsheet saved it."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import TINY, as_pairs, checkpoint, summary, train, write_tree

from fade_flower import FadeError
from fade_flower.app.data import lines
from fade_flower.app.data.image_table import ImageTable
from fade_flower.app.data.loading import load_data, load_device_data
from fade_flower.app.data.table import Columns
from fade_flower.app.runs.resuming import new_settings
from fade_flower.core.data.samples import DataSpec

CLASSES, SITES = ("1", "2", "10"), ("Bonn", "Köln")
ROWS = [
    (f"photos/{label}/{number}.png", label, SITES[number % 2])
    for label in CLASSES
    for number in range(10)
]
IID = {"split": "iid", "num-clients": 2, "clients-per-round": 2}
SMALL = {key: TINY[key] for key in TINY if "clients" not in key} | {"budgets": "full"}
SMALL |= {"dataset": "table", "data-dir": "data", "local-steps": 1, "attack-steps": 1}


def text(rows=ROWS, header="file,label,site", row="{},{},{}"):
    return "".join(f"{line}\n" for line in (header, *(row.format(*cells) for cells in rows)))


def write(content, name="train.csv"):
    Path("data", name).write_bytes(content if isinstance(content, bytes) else content.encode())


def load(changes=None):
    return load_data(new_settings({"dataset": "table", "data-dir": "data"} | (changes or {})))


def contents(data):
    parts = (*map(data.shard, data.shard_rows), data.validation, data.test)
    pixels = [(part.pixels().tobytes(), part.labels.tolist()) for part in parts]
    return data.spec, data.fingerprint, pixels


@pytest.fixture(autouse=True)
def _photos(_own_directory):
    write_tree("data/photos", CLASSES)
    write(text())


def test_a_table_equals_the_same_images_in_folders():
    folders = load(IID | {"dataset": "folder", "data-dir": "data/photos"})
    assert contents(load(IID)) == contents(folders)
    assert contents(load(IID | {"data-dir": "data/train.csv"})) == contents(folders)


def test_a_client_column_equals_a_folder_for_each_client():
    for file, label, site in ROWS:
        Path("sites", site, label).mkdir(parents=True, exist_ok=True)
        shutil.copy(Path("data", file), Path("sites", site, label))
    folders = load({"dataset": "folder", "data-dir": "sites", "split": "by-folder"})
    assert contents(load()) == contents(load({"split": "by-folder"})) == contents(folders)
    settings = new_settings({"dataset": "table", "data-dir": "data"})
    assert (settings.split, settings.num_clients, settings.clients_per_round) == ("by-column", 2, 2)


SAVED = {
    "semicolons": text().replace(",", ";"),
    "tabs": text().replace(",", "\t"),
    "excel's hint, mark and line ends": "\ufeffsep=;\r\n"
    + text().replace(",", ";").replace("\n", "\r\n"),
    "old line ends": text().replace("\n", "\r") + "\x1a",
    "titles": 'Photos, by site, "2026"\nImages\n,,\n' + text(),
    "empty rows and columns": text(header=",file,,label,site,", row="\n,{},,{},{},\n,,,"),
    "headers": text(header=" File Name ,CLASS,Site_ID"),
    "padded quotes": text(row=' "{}" , "{}" , "{}" '),
    "decimals": text(ROWS[:15], row="{},{}.0,{}") + text(ROWS[15:], row='{},"{},00",{}'),
    "other numerals": text().replace(",10,", ",1E+01,", 3).replace(",2,", ",\uff12,", 3),
    "a total": text() + "Total,130,\n",
    "pasted": f"```csv\n{text()}```".replace("Bonn", "\x1b[32mBonn\x1b[0m", 1),
    "a comment from a spreadsheet": text() + "# More,,\n",
    "stray quotes among tabs": text(header="file,label,site,note", row='{},{},{},"')
    .replace(",", "\t")
    .replace('"', '"a" b', 1),
    "windows paths": text().replace("/", "\\").replace("photos", ".\\PHOTOS"),
    "another machine's paths": text(row="C:\\Users\\me\\{},{},{}"),
    "no suffixes": text().replace(".png", ""),
    "sorted otherwise": text(ROWS[::-1], "site,notes,label,file", '{2},"a, b\nc",{1},{0}'),
    "spellings": text(ROWS[:15]) + "# More\n" + text(ROWS[15:]).replace("Köln", "ko\u0308ln "),
}


@pytest.mark.parametrize("kind", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(kind):
    clean = contents(load())
    write(SAVED[kind])
    assert contents(load()) == clean


FIRST = "photos/1/0.png,1,Bonn"
REFUSED = [
    (text().encode("cp1252"), r"not UTF-8: line 3 has .*K\\xf6.*CSV UTF-8"),
    (text().encode("utf-16"), "not UTF-8: line 1"),
    (text(ROWS[:1]).encode("utf-16-le"), "not UTF-8: line 1"),
    ("\n,,\n", "is empty"),
    (text([]), "lists no training images"),
    (text(header=""), "no column 'file'. Line 2 has 'photos/1/0.png'.*add a row"),
    (text(header="file,kind,site"), "label-column: .* Line 1 has 'file', 'kind', 'site'"),
    (text(header="file,class,category"), "label-column: .*'class' or 'category'"),
    (text(header="file,label,site,device"), "client-column: .*'site' or 'device'"),
    (text().replace(FIRST, FIRST + ", Germany"), "line 2 .* more cells .*'Germany'"),
    (text().replace(FIRST, 'photos/1/0.png,1,"Bonn'), "line 2 .* not valid CSV"),
    (text().replace(FIRST, "photos/1/0.png,,Bonn"), "line 2 .*0.png' has no label"),
    (text().replace(FIRST, "photos/1/0.png,#N/A,Bonn"), "line 2 .* no label, only '#N/A'"),
    (text().replace(FIRST, "photos/1/0.png,1"), "line 2 .* has no client"),
    (text().replace(FIRST, "photos/1/0.png,1.000,Bonn"), "line 2 .* could be 1 or 1000"),
    (text().replace(FIRST, "photos/1/0.png,01,Bonn"), "line 3 .*'1' may .*'01' on line 2"),
    (text().replace(FIRST, FIRST + "."), "line 4 .*'Bonn' may .*'Bonn.' on line 2"),
    (text().replace("Bonn", "1.200").replace("Köln", "1 200"), "line 3 .*'1 200' may .*'1.200'"),
    (text().replace("Bonn", "1.23E+11"), "line 2 .* may have lost digits"),
    (text().replace(FIRST, ",1,Bonn"), "line 2 .* names no file"),
    (text() + "a.png,1,Bonn\nb.png,1,Bonn\n", "line 32 .*'a.png'.*\n.*line 33 .*'b.png'"),
    (text() + "photos\\1\\..\\1\\0.PNG,2,Bonn\n", "line 32 .*0.png is also on line 2"),
    (text(ROWS[:10]), "has only the class '1'"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[each[1] for each in REFUSED])
def test_what_is_missing_or_ambiguous_is_named(content, message):
    write(content)
    with pytest.raises(FadeError, match=message):
        load()


def test_a_file_that_is_named_like_a_comment_or_a_total_is_an_image():
    for name in ("#1.png", "total.png"):
        shutil.copy("data/photos/1/0.png", Path("data", name))
    write("file\n#1.png\n# Comment\ntotal\n")
    found = ImageTable(Path("data"), Columns(), by_client=False, unlabelled=True)
    assert len(found.items) == 2


def test_a_name_that_fits_two_files_is_refused():
    shutil.copy("data/photos/1/0.png", "data/photos/1/0.jpg")
    write(text().replace(".png", ""))
    with pytest.raises(FadeError, match=r"line 2 .* could be .*0\.jpg or .*0\.png"):
        load()


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ROWS"])
def test_a_table_over_a_limit_is_refused(monkeypatch, limit):
    monkeypatch.setattr(lines, limit, 29)
    with pytest.raises(FadeError, match=r"over .*29 (bytes|rows)"):
        load()


def test_settings_name_the_columns():
    clean = contents(load())
    write(text(header="Datei,Art,dc:creator"))
    columns = {"file-column": "datei", "label-column": "Art", "client-column": "dc:creator"}
    assert contents(load(columns)) == clean
    with pytest.raises(FadeError, match=r"client-column: .*Did you mean 'dc:creator'"):
        load(columns | {"client-column": "dc:creater"})


def test_sets_come_from_further_tables_or_from_a_column(log):
    sets = {"train": ROWS[2::3], "val": ROWS[1::3], "Test": ROWS[::3]}
    for name, rows in sets.items():
        write(text(rows), f"{name}.csv")
    apart = load()
    assert apart.test.labels.tolist().count(0) == 4
    assert (len(apart.train), len(apart.validation), len(apart.test)) == (10, 10, 10)
    rows = [(*row, name) for name in sets for row in sets[name]]
    write(text(rows, "file,label,site,split", "{},{},{},{}"), "all.csv")
    assert contents(load({"data-dir": "data/all.csv"})) == contents(apart)
    assert "Skipped Test.csv, train.csv, val.csv" in log.text
    write(text(), "train.csv")
    with pytest.raises(FadeError, match=r"line 2 of train\.csv: .* also on line 2 of Test\.csv"):
        load()


def test_a_test_table_without_labels_and_a_lone_image_are_warned_of(log):
    write(text().replace(FIRST, "photos/1/0.png,l,Bonn"))
    without = contents(load())
    write("file\nunknown.png\n", "test.csv")
    assert contents(load()) == without
    assert "test.csv, which has no labels" in log.text
    assert "only one image: 'l' on line 2" in log.text


def test_a_run_that_reads_no_labels_takes_rows_without():
    write(text(header="file,site", row="{0},{2}"))
    data = load({"strategy": "fedmkd"})
    assert sum(map(len, (data.train, data.validation, data.test, data.public))) == 30


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num-clients": 3}, "has 2 clients in its client column, not 3"),
        ({"dp-noise-multiplier": 1, "norm": "group"}, "split: scores on the clients' own images"),
        ({"dataset": "folder", "data-dir": "data/train.csv"}, "needs dataset = 'table'"),
        ({"dataset": "folder", "split": "by-column"}, "needs dataset = 'table'"),
        ({"dataset": "mnist", "label-column": "y"}, "label-column: it needs dataset = 'table'"),
        ({"data-dir": "data/photos"}, "has no train.csv"),
    ],
)
def test_settings_that_contradict_the_table_are_refused(changes, message):
    with pytest.raises(FadeError, match=message):
        load(changes)


def test_fade_split_gives_each_client_its_own_images_only(fade):
    status, printed = fade("split", "--out", "out", *as_pairs(SMALL))
    assert not status
    assert "client-0: Bonn\nclient-1: Köln" in printed
    data = load()
    for client, site in enumerate(SITES):
        own = {Path("data", file).read_bytes() for file, _, owner in ROWS if owner == site}
        assert {file.read_bytes() for file in Path(f"out/client-{client}").rglob("*.png")} == own
        device = load_device_data(f"out/client-{client}", client, new_settings(SMALL), data.spec)
        assert device.train.pixels().tobytes() == data.shard(client).pixels().tobytes()


@pytest.mark.parametrize("place", ["data", "data/train.csv"])
def test_a_device_reads_its_table_as_one_client_s(place):
    settings, spec = new_settings({"dataset": "folder"}), DataSpec((3, 12, 12), CLASSES)
    folders = load_device_data("data/photos", 0, settings, spec)
    assert contents(load_device_data(place, 0, settings, spec)) == contents(folders)


def test_a_device_s_class_folders_win_over_a_table_unless_the_run_asks_for_one(log):
    write(text(ROWS[:20]).replace("photos/", ""), "photos/train.csv")
    for dataset, count in (("table", 20), ("folder", 30)):
        settings, spec = new_settings({"dataset": dataset}), DataSpec((3, 12, 12), CLASSES)
        assert len(load_device_data("data/photos", 0, settings, spec).train.store) == count
    assert "train.csv. To read it, set dataset = 'table'" in log.text


@pytest.mark.slow
def test_devices_train_on_tables_and_the_run_is_evaluated_on_one(fade, log):
    for site in SITES:
        write(text([row for row in ROWS if row[2] == site], "file,Art,site"), f"{site}.csv")
    nodes = [{"partition-id": n, "data-dir": f"data/{site}.csv"} for n, site in enumerate(SITES)]
    given = IID | {"dataset": "folder", "data-dir": "", "label-column": "art"}
    run = train("run", given | {"num-server-rounds": 1}, nodes=nodes, base=SMALL)
    assert summary(run)["images"]["classes"] == list(CLASSES)
    status, printed = fade("evaluate", run, "--data-dir", "data/Bonn.csv", "--no-checks", "--json")
    assert not status
    assert json.loads(printed)["dataset"] == "table"
    assert "The column 'site' of" in log.text


@pytest.mark.slow
def test_a_run_resumes_on_a_sorted_table_but_not_on_other_clients():
    base = SMALL | {"schedule-rounds": 2, "client-column": "dc:creator"}
    header = "file,label,dc:creator"
    write(text(header=header))
    whole = train("whole", base=base)
    train("run", {"num-server-rounds": 1}, base=base)
    write(text(header=header).replace(FIRST, "photos/1/0.png,1,Köln"))
    with pytest.raises(FadeError, match="the images have changed"):
        train("run", {"resume": True}, base=base)
    write(text(ROWS[::-1], header))
    assert checkpoint(train("run", {"resume": True}, base=base)) == checkpoint(whole)
