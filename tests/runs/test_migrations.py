"""Folders of earlier formats, as they are read and as they take today's format."""

import shutil
from pathlib import Path

import pytest
from helpers import summary

from fade_flower.runs import folder as folder_module
from fade_flower.runs.folder import RunFolder
from fade_flower.runs.migrations import FORMAT_VERSION


@pytest.fixture(params=["format-1", "format-2"])
def old(request):
    return RunFolder(shutil.copytree(Path(__file__).with_name(request.param), "run"))


@pytest.mark.parametrize("writes", range(4))
def test_a_kill_at_any_write_of_a_migration_leaves_the_same_settings(old, monkeypatch, writes):
    settings, write, left = old.read_settings(), folder_module.write_whole, iter(range(writes))

    def write_until_killed(path, content):
        if next(left, None) is None:
            raise KeyboardInterrupt
        write(path, content)

    monkeypatch.setattr(folder_module, "write_whole", write_until_killed)
    if is_whole := writes == 3:
        old.begin(settings, {})
    else:
        with pytest.raises(KeyboardInterrupt):
            old.begin(settings, {})
    assert old.read_settings() == settings
    assert (summary(old.path)["format_version"] == FORMAT_VERSION) == is_whole
