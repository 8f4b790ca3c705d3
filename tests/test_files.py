from pathlib import Path

import pytest
from disk import files_limited_to
from helpers import write_tree

from fade_flower.core.files import writing


@pytest.mark.parametrize(
    ("command", "place"),
    [
        ("new app", "app/strategies"),
        ("split --out shards", "shards"),
        ("split --out a --set dataset=folder --set data-dir=images", "/fade-flower/decoded/"),
    ],
)
def test_a_failed_write_names_its_place(fade, command, place):
    write_tree("images")
    with files_limited_to(100):
        error, _ = fade(*command.split())
    assert error.startswith("Error: Cannot write")
    assert place in error
    assert error.endswith(": File too large.")


def test_a_failed_read_is_not_called_a_write():
    with pytest.raises(FileNotFoundError), writing(Path("out/copy")):
        Path("absent/original").read_bytes()
