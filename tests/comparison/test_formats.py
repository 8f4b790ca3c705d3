import csv
import io
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from fade_flower.app.comparison.design import Row
from fade_flower.app.comparison.formats import as_csv, as_latex, as_markdown
from fade_flower.app.comparison.record import Record, Result, RowRecord, Tuning
from fade_flower.app.comparison.table import Table

AWKWARD = r"=1+1 | a_b & 50% <b>[x](y)</b> \input{z} $#~^*"
COSTS = {
    "least_budget_peak_memory_bytes": 2**20,
    "peak_memory_bytes": 3 * 2**20,
    "flops": 2 * 10**12,
}
COSTS |= {"bytes_up": 2**20, "bytes_down": 2**22, "jobs_over_budget": 0}


def table_of(name, **changes):
    shared = {"folder": "", "dataset": "mnist", "attack": "pgd-20", "epsilon": 0.1, "samples": 10}
    shared |= {"clean_accuracy": 0.9, "trusted": True, "costs": COSTS} | changes
    results = [Result(seed=n, robust_accuracy=0.4 + 0.1 * n, **shared) for n in range(3)]
    return Table(Record(seeds=3, rows=[RowRecord(name=name, results=results)]))


def test_cells_by_hand():
    table = table_of("a")
    assert table.cells(table.lines[0]) == [
        "a",
        "90.0 ± 0.0",
        "50.0 ± 10.0",
        "1.0",
        "3.0",
        "2",
        "5",
        "",
    ]
    assert "10 test images of mnist, under PGD-20 at radius 0.1" in table.caption
    assert "seeds 0, 1, 2" in table.caption


def test_a_row_whose_budgets_stand_for_more_bytes_gets_a_note():
    def row(budgets, size):
        [made] = table_of("a", costs=COSTS | {"least_budget_bytes": size}).record.rows
        return made.model_copy(update={"budgets": budgets})

    rows = [row("2-modules", 100), row("2-modules", 105), row("2-modules", 160), row("full", 300)]
    lines = Table(Record(seeds=3, rows=rows)).lines
    assert [bool(line.notes) for line in lines] == [False, False, True, False]


def paper_table():
    def row(name, clean, pgd, robust, **changes):
        given = {"clean_accuracy": clean, "pgd_accuracy": pgd, "attack": "autoattack"} | changes
        [made] = table_of(name, **given).record.rows
        for result in made.results:
            result.robust_accuracy = robust
        return made

    rows = [row("a", 0.9, 0.5, 0.3), row(AWKWARD, 0.8, 0.5001, 0.4)]
    return Table(Record(seeds=3, label="tab:x", rows=[*rows, row("c", 1, 1, 1, caveat="oracle")]))


def test_the_best_of_the_comparable_rows_is_bold_and_so_are_its_equals():
    table = paper_table()
    assert table.header[1:4] == ["clean %", "PGD-20 %", "AutoAttack %"]
    lines = as_markdown(table).splitlines()[2:5]
    assert [re.findall(r"\*\*([\d.]+) ", line) for line in lines] == [
        *(["90.0", "50.0"], ["50.0", "40.0"], [])
    ]
    assert as_latex(table).count(r"\textbf") == 4


def test_a_robust_accuracy_that_is_in_doubt_is_not_bold():
    record = paper_table().record
    doubted = table_of("d", clean_accuracy=0.95, attack="autoattack", trusted=False)
    record.rows += doubted.record.rows
    lines = as_markdown(Table(record)).splitlines()[2:6]
    bold = [re.findall(r"\*\*([\d.]+) ", line) for line in lines]
    assert bold == [["50.0"], ["50.0", "40.0"], [], ["95.0"]]


@pytest.mark.parametrize("written", [as_csv, as_markdown, as_latex])
def test_doubts_are_in_every_format(written):
    text = written(table_of("a", caveat="an oracle helps", trusted=False))
    assert "Not comparable: an oracle helps" in text
    assert "cannot be trusted" in text


def test_the_best_trial_has_the_highest_sum_of_accuracies():
    tuning = Tuning(
        key="a", validation={"1": (0.3, 0.72), "2": (0.4, 0.7), "3": (0.41, 0.5), "4": None}
    )
    assert (tuning.best, tuning.is_at_edge) == ("2", False)


def test_a_name_is_no_formula():
    [row] = csv.DictReader(io.StringIO(as_csv(table_of(AWKWARD))))
    assert row["run"] == f"'{AWKWARD}"


def test_a_name_is_no_markdown():
    tokens = MarkdownIt().enable("table").parse(as_markdown(table_of(AWKWARD)))
    cells = [tokens[at + 1].children for at, token in enumerate(tokens) if token.type == "td_open"]
    assert len(cells) == 8
    assert [(part.type, part.content) for part in cells[0]] == [("text", AWKWARD)]


def test_a_name_is_no_latex():
    expected = (
        r"=1+1 \textbar{} a\_b \& 50\% \textless{}b\textgreater{}{[}x](y)"
        r"\textless{}/b\textgreater{} "
        r"\textbackslash{}input\{z\} \$\#\textasciitilde{}\textasciicircum{}{*} & 90.0 $\pm$ 0.0 & "
    )
    assert expected in as_latex(table_of(AWKWARD))


def typeset(table, packages):
    """Returns LaTeX's log."""
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    preamble = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
    Path("a.tex").write_text(f"{preamble}\n{as_latex(table)}\\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "a"], capture_output=True, check=True)
    return Path("a.log").read_text()


def test_the_latex_compiles():
    typeset(paper_table(), "booktabs")
    assert r"\newlabel{tab:x}{{1}" in Path("a.aux").read_text()


def test_a_wide_table_fits_the_page_with_graphicx():
    wide = table_of("a long name " * 6)
    assert "Overfull" in typeset(wide, "booktabs")
    assert "Overfull" not in typeset(wide, "booktabs,graphicx")


@pytest.mark.slow
@given(st.text(min_size=1))
def test_any_name_is_one_folder(name):
    parts = Row(name, {}).folder({}, 0).parts
    assert len(parts) == 3
    assert parts[1].strip(".")
