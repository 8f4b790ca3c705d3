"""A comparison's table as CSV, Markdown and LaTeX. Names stay text in each."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from fade_flower.app.comparison.table import Best, Table
from fade_flower.core.files import write_whole

CSV_FIGURES = (
    *("clean_mean", "clean_std", "robust_mean", "robust_std"),
    *("smallest_memory_bytes", "peak_memory_bytes", "flops", "bytes_moved"),
)
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
}


def one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _for_spreadsheet(text: str) -> str:
    """Quote a cell that begins like a formula, since it would be run as one."""
    text = one_line(text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def records(table: Table) -> list[dict[str, Any]]:
    """Return each row's cells by their columns in `table.csv`. A cell without a value is None."""
    found = []
    for line in table.lines:
        row, f, first = line.row, line.figures, next(iter(line.row.results), None)
        costs = f and (f.memory_bytes, f.peak_memory_bytes, round(f.flops), round(f.bytes_moved))
        figures = (*f.clean, *f.robust, *costs) if f and costs else [None] * len(CSV_FIGURES)
        tuned = f"{row.tuning.key}={row.tuning.best}" if row.tuning and row.tuning.best else None
        cells: dict[str, Any] = {"run": row.name, "tuned": tuned}
        cells |= {**dict(zip(CSV_FIGURES, figures, strict=True)), "seeds": len(row.results)}
        cells |= {k: getattr(first, k, None) for k in ("dataset", "attack", "epsilon", "samples")}
        cells |= {"comparable": line.is_comparable, "notes": " ".join(line.notes)}
        cells["threat"] = first and first.threat
        cells["pgd_mean"], cells["pgd_std"] = line.accuracy("pgd") or (None, None)
        found.append(cells | {"label": row.title})
    return found


def as_csv(table: Table) -> str:
    out, rows = io.StringIO(), records(table)
    writer = csv.DictWriter(out, rows[0])
    writer.writeheader()
    for cells in rows:
        texts = {key: _for_spreadsheet(cells[key]) for key in ("run", "notes", "label")}
        writer.writerow(cells | texts | {"comparable": str(cells["comparable"]).lower()})
    return out.getvalue()


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", one_line(text))


def as_markdown(table: Table) -> str:
    def cell(text: str) -> str:
        return f"**{markdown_text(text)}**" if isinstance(text, Best) else markdown_text(text)

    header = list(map(markdown_text, table.header))
    rule = ["---", *["---:"] * (len(header) - 2), "---"]
    rows = [header, rule, *(list(map(cell, table.cells(line))) for line in table.lines)]
    notes = [f"- {markdown_text(note)}" for note in table.footnotes]
    lines = [
        *(f"| {' | '.join(row)} |" for row in rows),
        "",
        markdown_text(table.caption),
        "",
        *notes,
    ]
    return "\n".join(lines).rstrip() + "\n"


def _latex(text: str) -> str:
    return one_line(text).translate(str.maketrans(LATEX))


def as_latex(table: Table) -> str:
    def cell(text: str) -> str:
        return rf"\textbf{{\boldmath {_latex(text)}}}" if isinstance(text, Best) else _latex(text)

    def row(cells: list[str]) -> str:
        return " & ".join(map(cell, cells)) + r" \\"

    # A word to a line, so that the table fits a page.
    stacks = (
        r"\\".join(map(_latex, re.split(r" |(?<=-)(?=[a-z])", title))) for title in table.header
    )
    header = " & ".join(rf"\shortstack[r]{{{stack}}}" for stack in stacks) + r" \\"
    lines = [
        r"% Needs \usepackage{booktabs}. With graphicx, a wide table shrinks to fit.",
        r"\begin{table}",
        r"\centering\footnotesize\setlength{\tabcolsep}{2.5pt}",
        rf"\caption{{{_latex(' '.join([table.caption, *table.footnotes]))}}}",
        rf"\label{{{table.record.label or 'tab:comparison'}}}",
        r"\providecommand{\resizebox}[3]{#3}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 2)}l}}",
        *(r"\toprule", header, r"\midrule"),
        *(row(table.cells(line)) for line in table.lines),
        *(r"\bottomrule", r"\end{tabular}}", r"\end{table}"),
    ]
    return "\n".join(lines) + "\n"


def write_tables(table: Table, folder: Path) -> None:
    # With the mark, Excel reads the file as UTF-8.
    write_whole(folder / "table.csv", as_csv(table).encode("utf-8-sig"))
    write_whole(folder / "table.md", as_markdown(table).encode())
    write_whole(folder / "table.tex", as_latex(table).encode())
