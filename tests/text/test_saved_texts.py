"""Whatever texts a usual writer saves come back, all of them and unchanged."""

import csv
import json
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from fade_flower import FadeError
from fade_flower.app.data import lines
from fade_flower.app.data.table import Columns
from fade_flower.app.data.text_reader import TextTable
from fade_flower.app.runs.text_prediction import texts_in_file

PIECES = [
    *" ,;|\t\"'#\\\n\r\x0b\x0c\x1a\x1c\x85\u2028\u2029\u200b\u200f\ufeff",
    *('"', '" ', ' "', '""', "\r\n", "# ", "```", '="1"', "sep=;", "\x1b[31m"),
    *("text", "Question", "Total", "NA", "0", "card lost", "👩\u200d👧", "卡"),
]
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=6).map("".join)
TEXTS = st.lists(TEXT.filter(lambda text: "\0" not in text), min_size=1, max_size=8)
HEADERS = st.sampled_from(
    [("text",), ("text", "label"), ("label", "Sentence"), ("", "text"), ("id", "review", "label")]
)
in_one_folder = settings(
    max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def table(header, texts):
    def cell(name, at):
        return {"": at, "id": at, "label": "ab"[at % 2]}.get(name, texts[at])

    return [header, *([cell(name, at) for name in header] for at in range(len(texts)))]


def saved(name, content):
    (path := Path(name)).write_bytes(content.encode())
    return path


def check_both_readers(path, header, texts):
    assert texts_in_file(path) == texts
    if "label" in header:
        rows = TextTable(path, Columns(), by_client=False)
        expected = [(t.strip().replace("\r\n", "\n"), "ab"[at % 2]) for at, t in enumerate(texts)]
        found = zip(rows.texts, (item.label for item in rows.items), strict=True)
        assert sorted(found) == sorted(expected)


def looks_empty(text):
    return not lines.visible(text)


@in_one_folder
@given(
    texts=TEXTS,
    header=HEADERS,
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    ending=st.sampled_from(["\r\n", "\n"]),  # Excel's and Python's, and that of pandas.
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_texts_come_back_from_csv(texts, header, separator, quoting, ending, encoding):
    if quoting == csv.QUOTE_MINIMAL:  # What a file cannot tell from a line's end or an empty row.
        assume(not any(t.endswith("\r") for t in texts))
        assume(len(header) > 1 or not any(t and looks_empty(t) for t in texts))
        # This row shows that quotes enclose cells. The files without one are tested below.
        texts = [*texts, 'say "hi"'] if separator in "\t|" else texts
    path = Path("a.tsv" if separator == "\t" else "a.csv")
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.writer(file, delimiter=separator, quoting=quoting, lineterminator=ending)
        writer.writerows(table(header, texts))
    check_both_readers(path, header, texts)


@in_one_folder
@given(texts=TEXTS, header=HEADERS)
def test_texts_come_back_from_tabs_without_quoting(texts, header):
    texts = [text.replace("\t", "").replace("\n", "").rstrip("\r") for text in texts]
    texts = [*(text for text in texts if len(header) > 1 or not looks_empty(text)), '"Hi" I said']
    content = "".join("\t".join(map(str, row)) + "\n" for row in table(header, texts))
    check_both_readers(saved("a.tsv", content), header, texts)


@in_one_folder
@given(texts=TEXTS, header=HEADERS, is_ascii=st.booleans())
def test_texts_come_back_from_json_lines(texts, header, is_ascii):
    objects = (dict(zip(header, row, strict=True)) for row in table(header, texts)[1:])
    content = "".join(json.dumps(each, ensure_ascii=is_ascii) + "\n" for each in objects)
    check_both_readers(saved("a.jsonl", content), header, texts)


@in_one_folder
@given(texts=TEXTS, ending=st.sampled_from(["\r\n", "\n"]))
def test_texts_come_back_from_plain_lines(texts, ending):
    texts = [text.replace("\n", "").rstrip("\r") for text in texts if not looks_empty(text)]
    texts.append("the last")
    assert texts_in_file(saved("a.txt", "\ufeff" + ending.join(texts) + ending)) == texts


AB = ["a, b", "c"]
READ = [
    ("a.txt", "a, b\rc\r", AB, ""),
    ("a.csv", "text\na, b\n\n  \nc", AB, ""),
    ("a.csv", 'id, text\n1, "a, b" \n,\n2, c\n', AB, ""),
    ("a.csv", "text\n#a\n# b\ntext\nReview | c\n", ["#a", "# b", "text", "Review | c"], ""),
    ("a.csv", "text,label\n#a\n# b,\n", ["#a", "# b"], ""),
    ("a.csv", ",text\n0,a\n1,Question\n2,b\n", ["a", "Question", "b"], ""),
    ("a.csv", "message,type\na,text\nb,image\n", ["a", "b"], ""),
    ("a.csv", "sentence\ntext\nc\n", ["text", "c"], ""),
    ("a.csv", "text\n" + "long " * 30_000, ["long " * 30_000], ""),
    ("a.csv", "```csv\ntext\na, b\nc\n```", AB, "repeated headers: 5"),
    ("a.csv", "My texts\ntext\na, b\nc\n", AB, "above the header on line 2: 1"),
    ("a.csv", "sentence\n\ntext\nc\n", ["text", "c"], ""),
    ("a.csv", "text\nQuestion; id\na; b\n", ["Question; id", "a; b"], ""),
    ("a.csv", "Reviews\nday;text\nMon;a, b\nTue;c\n", AB, "above the header on line 2: 1"),
    ("a.csv", "By;Ann\nOn;Monday\n;\nid;query\n1;a, b\n2;c\n", AB, "above the header on line 4"),
    ("a.csv", "# From: x\n# Text\nsep=,\nmessage\na, b\nc\n", AB, "line 4: 1, 2, 3"),
    ("a.csv", "id;text\n1;a, b\n# More\n\ufeffid;text\n2;c\n", AB, "repeated headers: 3, 4"),
    ("a.csv", 'text,id\n"a,1\nb,2\nc",3\n', ["a,1\nb,2\nc"], "line 2 .* read as enclosing it"),
    ("a.tsv", 'text\tid\n" a\t1\nb\t2\nc "\t3\n', ['" a', "b", 'c "'], "line 2 .* read as text"),
    ("a.tsv", 'text\tid\n"a"\t1\nb\t2\n', ['"a"', "b"], ""),
    ("a.tsv", 'text\tid\n"a\nb"\t1\nc\t2\n', ["a\nb", "c"], ""),
    ("a.tsv", 'text\tid\n"a, b"\t1\nc\t2\n', AB, "line 2 .* read as enclosing it"),
]


@pytest.mark.parametrize(("name", "content", "texts", "warning"), READ, ids=range(len(READ)))
def test_all_rows_are_read_and_what_is_skipped_is_named(name, content, texts, warning, log):
    assert texts_in_file(saved(name, content)) == texts
    assert re.search(warning, log.text) if warning else not log.text


REFUSED = [
    ("a.csv", "id,note,type\n1,a,bug\n2,b,question\n3,c,bug\n", "Line 1 has 'id'.* If line 3 is"),
    ("a.csv", "note,type\na,text\nb,image\n", "Line 1 has 'note', 'type'"),
    ("a.csv", "note,type\n\na,text\n\nb,image\n", "Line 1 has 'note', 'type'"),
    ("a.csv", ",note,type\n0,a,text\n1,b,image\n", "Line 1 has 'note', 'type'"),
    ("a.csv", "lost\nfee\ntext\nlast\n", "If line 3 is the header, delete the lines above"),
    ("a.csv", "note\nlost\nReview | good\nlast\n", "has no column 'text'"),
    ("a.csv", "a,x\nb,y\ntext,label\nc,x\n", "If line 3 is the header"),
    ("a.csv", "Reviews\nday,comment\nMon,a\n", "could be line 1 or line 2"),
    ("a.csv", "review,comment\na,b\n", "'review' or 'comment'. Rename the others"),
    ("a.csv", "id,text\n1,a\nb\n", "line 3 .* ends before the column 'text'"),
    ("a.csv", "text,\na, b,\n", "line 2 .* 'b' is in no column"),
    ("a.csv", 'text\n"a\nb\n', "line 2 .* not valid CSV"),
    ("a.tsv", 'text\tid\n"a\t1\nb"\t2\n', "quotes on line 2 .* could enclose a cell, or be plain"),
    ("a.tsv", 'text\n"a\nb\nc"\n', "quotes on line 2 .* could enclose a cell, or be plain"),
    ("a.jsonl", '{"text": "a"}\n{"sentence": "b"}\n', "line 2 .* 'text', but has 'sentence'"),
    ("a.jsonl", '{"text": null}\n', "line 1 .* no value for 'text'"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_file_with_two_readings_or_none_is_refused(name, content, message):
    with pytest.raises(FadeError, match=message):
        texts_in_file(saved(name, content))


def test_the_run_s_column_comes_before_a_usual_one():
    assert texts_in_file(saved("a.csv", "text,Note\na,b\n"), "note") == ["b"]
    assert texts_in_file(saved("a.csv", "text,id\na,b\n"), "note") == ["a"]


@pytest.mark.parametrize(
    ("name", "head", "row"),
    [("a.txt", "", "a\n\n"), ("a.csv", "text\n", '"a\nb"\n'), ("a.jsonl", "", '{"text": "a"}\n\n')],
)
def test_the_limits_count_rows_and_the_length_of_a_line(name, head, row, monkeypatch):
    monkeypatch.setattr(lines, "MAX_ROWS", 3)
    monkeypatch.setattr(lines, "MAX_ROW_LENGTH", 20)
    assert len(texts_in_file(saved(name, head + 3 * row))) == 3
    with pytest.raises(FadeError, match="has over 3 rows"):
        texts_in_file(saved(name, head + 4 * row))
    with pytest.raises(FadeError, match="over the limit of 20 characters"):
        texts_in_file(saved(name, head + row.replace("a", "a" * 21)))


def with_labels(name, *labels):
    rows = "".join(f'text {at},"{label}"\n' for at, label in enumerate(labels))
    return saved(name, "text,label\n" + rows)


def items(path):
    return sorted((i.role, i.label) for i in TextTable(path, Columns(), by_client=False).items)


@pytest.mark.parametrize(
    "labels",
    [
        ("0", "4", "4,0"),
        ("1", "4,27"),
        ("1", "16 0"),
        ("1", "200", "1,200,300"),
        ("joy", "joy|anger"),
        ("joy", "anger", "Joy, anger"),
        ("['joy']", "['joy', 'anger']"),
        ("[4]", "[ 4 27]"),
    ],
)
def test_a_cell_with_several_labels_is_refused(labels):
    with pytest.raises(FadeError, match=f"line {len(labels) + 1} .* could be several labels"):
        items(with_labels("a.csv", *labels))


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (("0,0", "1,0", "4,0"), ("0", "1", "4")),
        (("0", "1", "1,00"), ("0", "1", "1")),
        (("maillot", "maillot, tank suit"), None),
        (("blue", "light", "light blue"), None),
        (("1", "2", "grade 1 2", "type 2"), None),
    ],
)
def test_a_name_or_a_number_with_a_separator_is_one_label(labels, classes):
    assert items(with_labels("a.csv", *labels)) == [("train", c) for c in classes or labels]


def test_held_out_labels_of_minus_one_are_none_unless_that_is_a_class():
    with_labels("test.csv", -1, "-1.0")
    with_labels("train.csv", 0, 1)
    assert items(Path()) == [("train", "0"), ("train", "1")]
    with_labels("train.csv", -1, 1)
    assert items(Path()) == [("test", "-1"), ("test", "-1"), ("train", "-1"), ("train", "1")]
    one = saved("all.csv", "text,label,split\na,0,train\nb,1,val\nc,-1,test\n")
    assert items(one) == [("train", "0"), ("validation", "1")]
