"""`dataset = "table"`: CSV files that give each image's file, label, and perhaps client."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

from fade_flower.data import names, spellings
from fade_flower.data.cache import digest
from fade_flower.data.image_files import MOST_UNREADABLE_NAMED, ImageFiles
from fade_flower.data.locating import Locator
from fade_flower.data.sheets import SAVE_AS, Column, Sheet
from fade_flower.data.source import MAX_IMAGES, ROLES, UNLABELLED, Item, Role
from fade_flower.errors import FadeError
from fade_flower.settings import Settings

SUFFIXES = {".csv", ".tsv"}
WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods", ".numbers"}
# As in `train_labels.csv`.
FILLERS = {"set", "data", "labels", "annotations", "metadata"}
PICTURE = "(image|img|photo|picture)"
FILE = ("file", f"{PICTURE}?(file|path|filepath|filename)s?", f"{PICTURE}(s|name|id)?", "id|name")
LABEL = ("label", "(label|class|category|target)(s|es|name|id)?", "species|diagnosis|y")
CLIENT = ("client(id|name)?", "(site|device|photographer|hospital)(id|name)?")
ROLE = Column("the column of train and test", ("split", "set|subset|dataset|usage|partition"))
TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


class Columns(NamedTuple):
    """Their names, where the usual ones do not tell."""

    file: str = ""
    label: str = ""
    client: str = ""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.file_column, settings.label_column, settings.client_column)


@dataclass(slots=True)
class _Row:
    table: Path
    line: int
    role: Role
    file: str
    label: str
    client: str

    def __str__(self) -> str:
        return f"line {self.line} of {self.table.name}"


def tables_in(folder: Path) -> list[Path]:
    """Without hidden files, and those by which Excel locks a table."""
    found = (path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES)
    return sorted(path for path in found if not path.name.startswith((".", "~$")))


def role_of(table: Path) -> Role | None:
    words = [word for word in re.split("[-_ ]", names.key(table.stem)) if word not in FILLERS]
    return ROLES.get(" ".join(words))


def client_column(path: Path, columns: Columns) -> str:
    """The name of the training table's, if it has one."""
    sheet = _sheet(_tables(path)["train"], columns)
    place = sheet.find(Column("client-column", CLIENT, columns.client))
    return "" if place is None else sheet.header[place]


def _tables(path: Path) -> dict[Role, Path]:
    if not path.exists():
        raise FadeError(f"data-dir: {path} does not exist.")
    if not path.is_dir():
        if path.suffix.lower() in WORKBOOKS:
            raise FadeError(f"data-dir: {path} is a workbook. {SAVE_AS}.")
        return {"train": path}
    found: dict[Role, Path] = {}
    for table in (tables := tables_in(path)):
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


def _sheet(table: Path, columns: Columns) -> Sheet:
    return Sheet(table, _required(columns))


def _required(columns: Columns) -> tuple[Column, Column]:
    return Column("file-column", FILE, columns.file), Column("label-column", LABEL, columns.label)


class Table(ImageFiles):
    def __init__(
        self, path: Path, columns: Columns, *, by_client: bool, unlabelled: bool = False
    ) -> None:
        tables = _tables(path)
        self.path = tables["train"]
        self.notes: list[str] = []
        self._columns, self._by_client, self._takes_unlabelled = columns, by_client, unlabelled
        self._problems: list[str] = []
        rows = [row for role in sorted(tables) for row in self._read(tables[role], role)]
        self._check_repeats(rows)
        self._agree(rows, "label")
        self._agree(rows, "client")
        if self._problems:
            lines = [f"\n  {problem}" for problem in self._problems]
            raise FadeError(
                f"data-dir: mend or remove these rows in {self.path.parent}:"
                + names.listed(lines, MOST_UNREADABLE_NAMED, "")
            )
        if not any(row.role == "train" for row in rows):
            raise FadeError(f"data-dir: {self.path} lists no training images.")

        # As in folders, so that sorting a table changes nothing.
        rows.sort(key=lambda r: (names.natural(Path(r.file).stem), names.key(r.label), r.file))
        self.items = [Item(row.role, row.label, row.client) for row in rows]
        self.roles = {row.role for row in rows}
        self._paths = [row.file for row in rows]
        self.version = digest([*(row.role for row in rows), *self._stamps()])
        self._note_lone_images(rows)
        others = (t for t in tables_in(self.path.parent) if t not in tables.values())
        if skipped := [table.name for table in others if path.is_dir() or role_of(table)]:
            self.notes.append(
                f"Skipped {names.listed(skipped)} in {self.path.parent}. Where data-dir is the "
                "folder, train.csv, validation.csv and test.csv are read"
            )

    def _read(self, table: Path, role: Role) -> list[_Row]:
        sheet = _sheet(table, self._columns)
        places = self._places(sheet, role)
        found = list(islice(sheet.rows(places), MAX_IMAGES + 1))
        if len(found) > MAX_IMAGES:
            raise FadeError(f"data-dir: {table} has over {MAX_IMAGES:,} rows.")
        if found and TOTAL.fullmatch(found[-1][1]["file"]):
            self.notes.append(f"Skipped the total on line {found.pop()[0]} of {table}")
        # As competitions hand out. It sets nothing aside.
        if role != "train" and not any(cells.get("label") for _, cells in found):
            self.notes.append(f"Skipped {table}, which has no labels")
            return []
        has_roles = any(names.key(cells.get("role", "")) in ROLES for _, cells in found)
        locator = Locator(table, [cells["file"] for _, cells in found])
        rows = []
        for line, cells in found:
            label, client = cells.get("label", ""), cells.get("client", "")
            rows.append(row := _Row(table, line, role, cells["file"], label, client))
            if has_roles:
                self._take_role(row, cells["role"])
            self._check_values(row)
            self._locate(row, locator)
        return rows

    def _places(self, sheet: Sheet, role: Role) -> dict[str, int]:
        file, label = _required(self._columns)
        client = Column("client-column", CLIENT, self._columns.client)
        is_train = role == "train"
        wanted = [
            ("file", file, True),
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

    def _take_role(self, row: _Row, written: str) -> None:
        if names.key(written) not in ROLES:
            self._problems.append(f"{row}: {written!r} is not train, validation or test")
        row.role = ROLES.get(names.key(written), row.role)

    def _check_values(self, row: _Row) -> None:
        is_train = row.role == "train"
        for kind, may_lack in (
            ("label", is_train and self._takes_unlabelled),
            ("client", not (is_train and self._by_client)),
        ):
            if spellings.NO_VALUE.fullmatch(value := getattr(row, kind)):
                setattr(row, kind, UNLABELLED if kind == "label" else "")
                if not may_lack:
                    hint = f", only {value!r}. If that is a name, spell it out" if value else ""
                    self._problems.append(f"{row}: {row.file!r} has no {kind}{hint}")

    def _locate(self, row: _Row, locator: Locator) -> None:
        found = locator.find(row.file) if row.file else []
        if len(found) > 1:
            self._problems.append(f"{row}: {row.file!r} could be {' or '.join(found)}. Say which")
        elif not found:
            reason = f"there is no file {row.file!r} in {locator.folder}"
            self._problems.append(f"{row}: {reason if row.file else 'it names no file'}")
        row.file = os.path.normpath(found[0]) if len(found) == 1 else ""

    def _check_repeats(self, rows: list[_Row]) -> None:
        """A repeat would weigh double, contradict its label, or be both trained and tested on."""
        first: dict[str, _Row] = {}
        for row in rows:
            if row.file and (other := first.setdefault(row.file, row)) is not row:
                self._problems.append(f"{row}: {row.file} is also on {other}")

    def _agree(self, rows: list[_Row], kind: str) -> None:
        """Gives each label, or each client, one spelling."""
        first: dict[str, _Row] = {}
        for row in rows:
            first.setdefault(getattr(row, kind), row)
        first.pop("", None)
        plain = {value: spellings.plain(value) for value in first}
        self._problems += spellings.ambiguities(first)
        if kind == "label":
            self.notes += names.merges(plain.values(), self.path)
        spelling = {names.key(name): name for name in names.agreed(plain.values())}
        agreed = {value: spelling[names.key(name)] for value, name in plain.items()}
        if kind == "client":
            merged = sorted({(n, agreed[v]) for v, n in plain.items() if n != agreed[v]})
            self.notes += [f"{a!r} and {b!r} in {self.path} are one client" for a, b in merged]
        for row in rows:
            setattr(row, kind, agreed.get(getattr(row, kind), ""))

    def _note_lone_images(self, rows: list[_Row]) -> None:
        """Most often a slip in typing."""
        counts = Counter(row.label for row in rows)
        if lone := [f"{row.label!r} on {row}" for row in rows if counts[row.label] == 1]:
            self.notes.append(f"These classes have only one image: {names.listed(lone)}")
