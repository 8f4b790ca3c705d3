"""An export is whole or absent, wherever its writing stops."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from fade_flower import FadeError
from fade_flower.app.runs.export_files import check_free, write_export
from fade_flower.core.files import only_writer

FOLDER = {"config.json": b"a", "model.safetensors": b"b", "tokenizer.json": b"c"}


def held_by(path):
    if path.is_file():
        return {"": path.read_bytes()}
    return {each.name: each.read_bytes() for each in path.glob("[!.]*")}


def copies_at_each_step(monkeypatch, target, files):
    """What a kill would leave of `work/`, before and after each write and rename."""
    copies, home = [], Path.cwd().parent if target == Path() else Path.cwd()

    def watched(step):
        def call(*arguments):
            copies.append(shutil.copytree(home / "work", home / f"copy{len(copies)}"))
            step(*arguments)
            copies.append(shutil.copytree(home / "work", home / f"copy{len(copies)}"))

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace"):
            patch.setattr(os, name, watched(getattr(os, name)))
        write_export(target, files)
    return copies


@pytest.mark.parametrize(("files", "exists"), [({"": b"a"}, 0), (FOLDER, 0), (FOLDER, 1)])
def test_a_kill_leaves_all_or_nothing_and_never_blocks_the_next(monkeypatch, files, exists):
    Path("work/out" if exists else "work").mkdir(parents=True)
    *before, last = copies_at_each_step(monkeypatch, Path("work/out"), files)
    assert held_by(last / "out") == held_by(Path("work/out")) == files
    assert len(before) > len(files)
    for copy in before:
        assert held_by(copy / "out") == {}
        check_free(copy / "out", is_folder=files is FOLDER)
        write_export(copy / "out", files)
        assert (held_by(copy / "out"), [each.name for each in copy.iterdir()]) == (files, ["out"])


def test_the_current_folder_stays_and_gets_its_config_last(monkeypatch):
    Path("work").mkdir()
    monkeypatch.chdir("work")
    copies = copies_at_each_step(monkeypatch, Path(), FOLDER)
    assert held_by(Path()) == FOLDER
    assert {len(held_by(copy)) for copy in copies} == {0, 1, 2, 3}
    for copy in copies:
        assert "config.json" not in held_by(copy) or held_by(copy) == FOLDER
        monkeypatch.chdir(copy)
        write_export(Path(), {"other": b"d"})
        assert [each.name for each in Path().iterdir()] == ["other"]


def test_a_link_to_an_empty_folder_stays_a_link():
    Path("disk").mkdir(0o700)
    Path("out").symlink_to("disk")
    write_export(Path("out"), FOLDER)
    assert (Path("out").is_symlink(), held_by(Path("disk"))) == (True, FOLDER)
    assert Path("disk").stat().st_mode & 0o777 == 0o700


def test_two_exports_cannot_share_a_name():
    with only_writer(Path(".out.export.draft"), rival="export", patience=0):
        with pytest.raises(FadeError, match="Another export"):
            write_export(Path("out"), FOLDER)
        assert Path(".out.export.draft").exists()


def test_a_disk_that_fills_leaves_no_file_and_no_new_folder(monkeypatch):
    def fsync(descriptor):
        if list(Path().rglob("model.safetensors")):
            raise OSError(errno.ENOSPC, "No space left on device")

    Path("old").mkdir()
    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(FadeError, match="out: No space left"):
        write_export(Path("old/new/out"), FOLDER)
    assert list(Path().rglob("*")) == [Path("old")]
