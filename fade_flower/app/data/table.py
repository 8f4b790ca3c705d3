"""`dataset = "table"`: CSV files that give each sample, its label, and perhaps its client."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import ClassVar, NamedTuple

from fade_flower.app.data import names, spellings
from fade_flower.app.data.findings import leave_out
from fade_flower.app.data.image_files import MOST_UNREADABLE_NAMED
from fade_flower.app.data.lines import SAVE_AS
from fade_flower.app.data.sheets import Column, Sheet
from fade_flower.app.data.source import ROLES, UNLABELLED, Item, Role
from fade_flower.errors import FadeError

SUFFIXES = {".csv", ".tsv"}
WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods", ".numbers"}
# As in `train_labels.csv`.
FILLERS = {"set", "data", "labels", "annotations", "metadata"}
LABEL = ("label", "(label|class|category|target)(s|es|name|id)?", "species|diagnosis|y")
CLIENT = ("client(id|name)?", "(site|device|photographer|hospital)(id|name)?")
# Benchmarks such as GLUE give this in place of their test sets' labels.
HIDDEN_LABEL = "-1"
ROLE = Column("the column of train and test", ("split", "set|subset|dataset|usage|partition"))


class Columns(NamedTuple):
    """Holds the columns' names, where the usual ones do not tell."""

    content: str = ""
    label: str = ""
    client: str = ""


@dataclass(slots=True)
class Row:
    table: Path
    line: int
    role: Role
    content: str
    label: str
    client: str
    is_left_out: bool = False

    def __str__(self) -> str:
        return f"line {self.line} of {self.table.name}"


def tables_in(folder: Path, suffixes: Container[str] = SUFFIXES) -> list[Path]:
    """Return the folder's tables, without hidden files and those by which Excel locks a table."""
    found = (path for path in folder.iterdir() if path.suffix.lower() in suffixes)
    return sorted(path for path in found if not path.name.startswith((".", "~$")))


def role_of(table: Path) -> Role | None:
    words = [word for word in re.split("[-_ ]", names.key(table.stem)) if word not in FILLERS]
    return ROLES.get(" ".join(words))


def _tables(path: Path, suffixes: Container[str]) -> dict[Role, Path]:
    if not path.exists():
        raise FadeError(f"data-dir: {path} does not exist.")
    if not path.is_dir():
        if path.suffix.lower() in WORKBOOKS:
            raise FadeError(f"data-dir: {path} is a workbook. {SAVE_AS}.")
        return {"train": path}
    found: dict[Role, Path] = {}
    for table in (tables := tables_in(path, suffixes)):
        if (role := role_of(table)) and found.setdefault(role, table) != table:
            raise FadeError(
                f"data-dir: {found[role]} and {table.name} are both for the {role} set. Keep one."
            )
    if len(unnamed := [table for table in tables if not role_of(table)]) == 1:
        found.setdefault("train", unnamed[0])
    if "train" not in found:
        has_workbook = any(entry.suffix.lower() in WORKBOOKS for entry in path.iterdir())
        advice = f"{SAVE_AS}, not as a workbook" if has_workbook else "Add it, or name one CSV file"
        raise FadeError(f"data-dir: {path} has no train.csv. {advice}.")
    return found


class LabelledRows(ABC):
    """Reads labelled rows from tables. A subclass says what a row holds beside its label."""

    CONTENT: ClassVar[Column]
    NOUN: ClassVar[str]
    SUFFIXES: ClassVar = SUFFIXES

    def __init__(
        self, path: Path, columns: Columns, *, by_client: bool, unlabelled: bool = False
    ) -> None:
        tables = _tables(path, self.SUFFIXES)
        self.path = tables["train"]
        self.notes: list[str] = []
        self._columns, self._by_client, self._takes_unlabelled = columns, by_client, unlabelled
        self._problems: list[str] = []
        read = {tables[role]: self._read(tables[role], role) for role in sorted(tables)}
        trained = {row.label for row in read[self.path] if row.role == "train"}
        rows = []
        for table, found in read.items():
            if kept := self._labelled_sets(table, found, trained):
                self._check_rows(kept)
            rows += kept
        # A set stays the user's while its files are missing, or others would be held out instead.
        self.roles = {row.role for row in rows}
        self._check_repeats([row for row in rows if not row.is_left_out])
        for kind in ("label", "client"):
            self._agree([row for row in rows if not row.is_left_out], kind)
        rows = [row for row in rows if not row.is_left_out]
        if self._problems:
            lines = [f"\n  {problem}" for problem in self._problems]
            raise FadeError(
                f"data-dir: mend or remove these rows in {self.path.parent}:"
                + names.listed(lines, MOST_UNREADABLE_NAMED, "")
            )
        if not trained:
            raise FadeError(f"data-dir: {self.path} lists no training {self.NOUN}s.")

        self.first_rows = {row.label: row for row in reversed(rows)}
        """Where each label first stands, for messages."""
        self.version = self._take(rows)
        self.items = [Item(row.role, row.label, row.client) for row in rows]
        self._note_lone_samples(rows)
        others = (t for t in tables_in(self.path.parent, self.SUFFIXES) if t not in tables.values())
        if skipped := [table.name for table in others if path.is_dir() or role_of(table)]:
            self.notes.append(
                f"Skipped {names.listed(skipped)} in {self.path.parent}. Where data-dir is the "
                "folder, train.csv, validation.csv and test.csv are read"
            )

    @staticmethod
    def sheet(path: Path, expected: Sequence[Column]) -> Sheet:
        return Sheet(path, expected)

    @classmethod
    def columns_in(cls, config: Mapping[str, object]) -> Columns:
        keys = cls.CONTENT.setting, "label-column", "client-column"
        return Columns._make(str(config.get(key, "")).strip() for key in keys)

    @classmethod
    def client_column(cls, path: Path, columns: Columns) -> str:
        """Return the name of the training table's client column, if it has one."""
        sheet = cls.sheet(_tables(path, cls.SUFFIXES)["train"], cls._required(columns))
        place = sheet.find(Column("client-column", CLIENT, columns.client))
        return "" if place is None else sheet.header[place]

    @classmethod
    def _required(cls, columns: Columns) -> tuple[Column, Column]:
        content = cls.CONTENT._replace(chosen=columns.content)
        return content, Column("label-column", LABEL, columns.label)

    @abstractmethod
    def _take(self, rows: list[Row]) -> str:
        """Sort the rows, so that a table's order changes nothing. Return the content's version."""

    def _reject(self, row: Row, problem: str) -> None:
        row.is_left_out = leave_out(f"line {row.line} of {row.table}", problem)
        if not row.is_left_out:
            self._problems.append(f"{row}: {problem}")

    def _is_total(self, row: Row) -> bool:
        return False

    def _check_rows(self, rows: list[Row]) -> None:
        """Add the problems in one table's rows to those that are reported."""
        for row in rows:
            self._check_values(row)

    def _check_repeats(self, rows: list[Row]) -> None:
        return

    def _read(self, table: Path, role: Role) -> list[Row]:
        sheet = self.sheet(table, self._required(self._columns))
        places = self._places(sheet, role)
        rows, roles, tidy = [], [], cache(spellings.tidy_cell)
        for line, cells in sheet.rows(places):
            label, client = tidy(cells.get("label", "")), tidy(cells.get("client", ""))
            rows.append(Row(table, line, role, cells["content"], label, client))
            roles.append(tidy(cells.get("role", "")))
        self.notes += sheet.notes
        if rows and self._is_total(rows[-1]):
            self.notes.append(f"Skipped the total on line {rows.pop().line} of {table}")
            roles.pop()
        if any(names.key(written) in ROLES for written in set(roles)):
            for row, written in zip(rows, roles, strict=True):
                self._take_role(row, written)
        return rows

    def _labelled_sets(self, table: Path, rows: list[Row], trained: set[str]) -> list[Row]:
        """Return the rows without any held-out set that has no labels, as in competitions."""
        hidden = {HIDDEN_LABEL} - set(map(spellings.plain, trained))
        labels = {(row.role, row.label) for row in rows}
        labelled = {"train"} | {
            role
            for role, label in labels
            if not (spellings.NO_VALUE.fullmatch(label) or spellings.plain(label) in hidden)
        }
        if table != self.path and len(labelled) == 1:
            self.notes.append(f"Skipped {table}, which has no labels")
        elif skipped := " and ".join(sorted({role for role, _ in labels} - labelled)):
            self.notes.append(f"Skipped the {skipped} rows of {table}, which have no labels")
        return [row for row in rows if row.role in labelled]

    def _places(self, sheet: Sheet, role: Role) -> dict[str, int]:
        content, label = self._required(self._columns)
        client = Column("client-column", CLIENT, self._columns.client)
        is_train = role == "train"
        wanted = [
            ("content", content, True),
            ("label", label, is_train and (bool(label.chosen) or not self._takes_unlabelled)),
            *[("client", client, is_train)] * self._by_client,
            *[("role", ROLE, False)] * is_train,
        ]
        for _, column, is_needed in wanted:
            if is_needed and not column.places(sheet.header):
                raise sheet.lacks(column)
        present = ((name, column) for name, column, _ in wanted if column.places(sheet.header))
        places = {name: at for name, column in present if (at := sheet.find(column)) is not None}
        if not self._by_client and is_train and (unused := client.places(sheet.header)):
            self.notes.append(
                f"The column {sheet.header[unused[0]]!r} of {sheet.path} is not used. "
                "It gives the clients only in a run's own data-dir, under split = 'by-column'"
            )
        return places

    def _take_role(self, row: Row, written: str) -> None:
        if names.key(written) not in ROLES:
            self._reject(row, f"{written!r} is not train, validation or test")
        row.role = ROLES.get(names.key(written), row.role)

    def _check_values(self, row: Row) -> None:
        is_train = row.role == "train"
        for kind, may_lack in (
            ("label", is_train and self._takes_unlabelled),
            ("client", not (is_train and self._by_client)),
        ):
            if spellings.NO_VALUE.fullmatch(value := getattr(row, kind)):
                setattr(row, kind, UNLABELLED if kind == "label" else "")
                if not may_lack:
                    hint = f", only {value!r}. If that is a name, spell it out" if value else ""
                    self._reject(row, f"{row.content[:200]!r} has no {kind}{hint}")

    def _agree(self, rows: list[Row], kind: str) -> None:
        """Give each label, or each client, one spelling."""
        first: dict[str, Row] = {}
        for row in rows:
            first.setdefault(getattr(row, kind), row)
        first.pop("", None)
        lists = spellings.lists(first) if kind == "label" else ()
        doubts = [*lists, *spellings.ambiguities(first)]
        for value, problem in doubts:
            self._reject(first[value], problem)
        if left_out := {value: problem for value, problem in doubts if first[value].is_left_out}:
            for row in (row for row in rows if getattr(row, kind) in left_out):
                self._reject(row, left_out[getattr(row, kind)])
        plain = {value: spellings.plain(value) for value in first if value not in left_out}
        if kind == "label":
            self.notes += names.merges(plain.values(), self.path)
        spelling = {names.key(name): name for name in names.agreed(plain.values())}
        agreed = {value: spelling[names.key(name)] for value, name in plain.items()}
        if kind == "client":
            merged = sorted({(n, agreed[v]) for v, n in plain.items() if n != agreed[v]})
            self.notes += [f"{a!r} and {b!r} in {self.path} are one client" for a, b in merged]
        for row in rows:
            setattr(row, kind, agreed.get(getattr(row, kind), ""))

    def _note_lone_samples(self, rows: list[Row]) -> None:
        """Note the classes that have only one sample, which is most often a slip in typing."""
        counts = Counter(row.label for row in rows)
        if lone := [f"{row.label!r} on {row}" for row in rows if counts[row.label] == 1]:
            self.notes.append(f"These classes have only one {self.NOUN}: {names.listed(lone)}")
