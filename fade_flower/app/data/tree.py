"""Images in folders: `[<client>/][train|validation|test/]<class>/.../<image>`."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from fade_flower.app.data import names, pictures
from fade_flower.app.data.cache import digest
from fade_flower.app.data.findings import leave_out
from fade_flower.app.data.image_files import ImageFiles
from fade_flower.app.data.source import ROLES, UNLABELLED, Item, Role
from fade_flower.core.file_names import check_utf8
from fade_flower.errors import FadeError
from fade_flower.federation.data.limits import MAX_IMAGES

# Left behind by archivers and file servers. Names that start with a dot are skipped as well.
LITTER = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "lost+found",
}
# As in `training_set` and `seg_test`.
FILLERS = {"set", "data", "dataset", "split", "images", "imgs", "seg"}
WITHOUT_LABELS = {UNLABELLED, "unlabeled"}
LAYOUT = "Images go in <class>/<image>, with or without train/ and test/ above that."


def _visible(folder: Path) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            yield from (e for e in entries if e.name[0] != "." and e.name.casefold() not in LITTER)
    except OSError as error:
        if not leave_out(folder, str(error.strerror)):
            raise


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link in a loop, or into a closed folder. Reading it as a file says so.
        return False


def _subfolders(folder: Path) -> list[Path]:
    found = (Path(entry.path) for entry in _visible(folder) if _is_folder(entry))
    return sorted(found, key=lambda path: (names.natural(path.name), path.name))


def _is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in pictures.SUFFIXES


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield every file below the folder.

    Links are followed, unless they lead back to where we came from.
    """
    if (real := folder.resolve()) not in above:
        for entry in _visible(folder):
            if _is_folder(entry):
                yield from _files(Path(entry.path), (*above, real))
            else:
                yield entry.path


def _loose(folder: Path) -> Iterator[str]:
    return (entry.path for entry in _visible(folder) if not _is_folder(entry))


def loose_data(folder: Path) -> list[str]:
    """Return the images and arrays that lie directly in the folder."""
    return [file for file in _loose(folder) if _is_image(file) or file.lower().endswith(".npz")]


def _holds_images(folder: Path) -> bool:
    return any(map(_is_image, _files(folder)))


def _role(folder: Path) -> Role | None:
    words = [word for word in re.split("[-_ ]", names.key(folder.name)) if word not in FILLERS]
    return ROLES.get(" ".join(words))


def _holds_classes(folder: Path) -> bool:
    return any(map(_holds_images, _subfolders(folder)))


def _has_roles(folder: Path) -> bool:
    """Return whether the folder is divided into `train/` and other sets.

    A folder named `train` that holds images itself, not classes, is the class of trains.
    """
    return any(_role(sub) == "train" and _holds_classes(sub) for sub in _subfolders(folder))


def _is_named_legibly(folder: Path) -> bool:
    """Say whether a class's name is UTF-8. If not, its images are refused or left out."""
    try:
        check_utf8(folder.name, f"data-dir: in {folder.parent}, the class")
    except FadeError:
        if _holds_images(folder) and not leave_out(folder, "its name is not UTF-8"):
            raise
        return False
    return True


def has_classes(folder: Path) -> bool:
    """Return whether the folder can be read as several classes' folders."""
    return _has_roles(folder) or len(client_folders(folder)) > 1


def client_folders(root: Path) -> list[Path]:
    """Return the clients' folders, for `by-folder`.

    A `test/` or `validation/` beside the clients belongs to them all.
    """
    if not root.is_dir():
        raise FadeError(f"data-dir: {root} is not a folder, which split = 'by-folder' needs.")
    if _has_roles(root):
        raise FadeError(
            f"split: 'by-folder' needs a folder for each client, but {root} holds train/. "
            "Lay it out as <client>/train/<class>/<image>, or choose another split."
        )
    return [sub for sub in _subfolders(root) if _role(sub) is None and _holds_images(sub)]


class Tree(ImageFiles):
    def __init__(self, path: Path, *, by_folder: bool, unlabelled: bool = False) -> None:
        found: list[tuple[tuple[str, str], str, str, Item]] = []

        def add(item: Item, name: str, file: str) -> None:
            found.append((names.natural(name), names.key(item.label), file, item))

        walk = Walk(path, add, by_folder=by_folder, unlabelled=unlabelled)
        if not any(item.role == "train" for *_, item in found):
            raise FadeError(f"data-dir: found no training images in {path}. {LAYOUT}")
        # By file name first, so that the folders which `fade split` writes keep a shard's order.
        found.sort()
        self.path, self.roles, self.notes = path, walk.roles, walk.notes
        self.items = [item for *_, item in found]
        self.files = [file for *_, file, _ in found]
        self.version = digest([by_folder, *self._stamps()])


class Walk:
    """Gives `add` each image's item, its name within its class and its path, and keeps none."""

    def __init__(
        self,
        path: Path,
        add: Callable[[Item, str, str], None],
        *,
        by_folder: bool,
        unlabelled: bool,
    ) -> None:
        self.path, self._add_image, self._takes_unlabelled = path, add, unlabelled
        self.roles: set[Role] = set()
        self.notes: list[str] = []
        self._present: set[tuple[str, Role]] = set()
        self._found, self._skipped, self._first_skipped = 0, 0, ""
        self._empty: list[str] = []
        if by_folder:
            self._read_clients(client_folders(path))
        else:
            inner = _subfolders(path)
            # Unpacking an archive often adds one folder around everything.
            is_wrapped = len(inner) == 1 and not _has_roles(path) and _has_roles(inner[0])
            self._skip(loose_data(path) if is_wrapped else [])
            self._read_owner(inner[0] if is_wrapped else path, "")
        if self._skipped:
            self.notes.append(
                f"Skipped {self._skipped:,} files that are not images in a class's folder, "
                f"such as {self._first_skipped}"
            )
        if self._empty:
            self.notes.append(
                f"Skipped these folders, which hold no images: {names.listed(self._empty)}"
            )

    def _read_clients(self, folders: list[Path]) -> None:
        for folder in folders:
            self._read_owner(folder, folder.name)
        self._read_roles([sub for sub in _subfolders(self.path) if _role(sub)], "")
        self._skip(loose_data(self.path))
        others = set(_subfolders(self.path)) - set(folders)
        self._empty += sorted(str(sub) for sub in others if _role(sub) is None)
        present = self._present
        for role in ("train", *sorted(self.roles - {"train"})):
            lacking = [folder for folder in folders if (folder.name, role) not in present]
            if lacking and role == "train":
                raise FadeError(f"data-dir: the client {lacking[0]} has no classes. {LAYOUT}")
            if lacking and ("", role) not in present:
                self.notes.append(
                    f"The {role} set has nothing from {len(lacking)} of {len(folders)} clients, "
                    f"such as {lacking[0].name}"
                )

    def _read_owner(self, folder: Path, client: str) -> None:
        # Beside nothing but test/ or validation/, a train/ without classes is not one of trains.
        roles = set(map(_role, _subfolders(folder)))
        has_bare_train = self._takes_unlabelled and "train" in roles and None not in roles
        if not (_has_roles(folder) or has_bare_train):
            held_out = [sub for sub in _subfolders(folder) if _role(sub) and _holds_classes(sub)]
            self._read_classes(folder, "train", client, but=held_out)
            self._read_roles(held_out, client)
            return
        self._read_roles([sub for sub in _subfolders(folder) if _role(sub)], client)
        self._skip(loose_data(folder))
        for sub in _subfolders(folder):
            if self._is_unlabelled(sub):
                self._add(_files(sub), sub, Item("train", UNLABELLED, client))
            elif _role(sub) is None and _holds_images(sub):
                self.notes.append(f"Skipped {sub}, which is not train/, validation/ or test/")

    def _read_roles(self, folders: list[Path], client: str) -> None:
        for folder in folders:
            role, before = _role(folder) or "train", self._found
            self._read_classes(folder, role, client)
            # One with images but no classes, as competitions hand out, sets nothing aside.
            if self._found > before or not _holds_images(folder):
                self.roles.add(role)

    def _read_classes(
        self, folder: Path, role: Role, client: str, but: Collection[Path] = ()
    ) -> None:
        loose = _loose(folder)
        if self._takes_unlabelled and role == "train":
            self._add(loose, folder, Item(role, UNLABELLED, client))
        else:
            self._skip(loose)
        classes = [sub for sub in _subfolders(folder) if sub not in but]
        self.notes += names.merges((sub.name for sub in classes), folder)
        for sub in classes:
            label = UNLABELLED if self._is_unlabelled(sub) else sub.name
            before = self._found
            if _is_named_legibly(sub):
                self._add(_files(sub), sub, Item(role, label, client))
                self._empty += [str(sub)] * (self._found == before)
        self._check_not_clients(classes)

    def _is_unlabelled(self, folder: Path) -> bool:
        return self._takes_unlabelled and names.key(folder.name) in WITHOUT_LABELS

    def _add(self, files: Iterable[str], folder: Path, item: Item) -> None:
        start = len(str(folder)) + 1
        for file in files:
            if _is_image(file):
                self._found += 1
                self._check_count()
                self._present.add((item.client, item.role))
                self._add_image(item, file[start : file.rfind(".")], file)
            else:
                self._skip([file])

    def _skip(self, files: Iterable[str]) -> None:
        for file in files:
            self._skipped += 1
            self._check_count()
            self._first_skipped = min(self._first_skipped or file, file)

    def _check_count(self) -> None:
        if self._found + self._skipped > MAX_IMAGES:
            raise FadeError(f"data-dir: {self.path} holds over {MAX_IMAGES:,} files.")

    def _check_not_clients(self, classes: list[Path]) -> None:
        """Refuse, or note, folders that look like clients and not like classes.

        A folder for each client would train without complaint, on the clients' names.
        """
        if any(map(_has_roles, classes)):
            raise FadeError(
                f"data-dir: the folders in {classes[0].parent} each hold a train/. "
                "If they are clients, set split = 'by-folder'. On a device, name one of them."
            )
        inner = Counter(sub.name for folder in classes for sub in _subfolders(folder))
        if inner and (common := inner.most_common(1)[0])[1] > 1:
            self.notes.append(
                f"{common[0]}/ lies in several folders of {classes[0].parent}, which are read as "
                "classes. If they are clients, set split = 'by-folder'"
            )
