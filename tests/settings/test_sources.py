from pathlib import Path

import pytest

from fade_flower import FadeError
from fade_flower.core.options.sources import read_config, read_pairs


def test_a_file_saved_on_windows():
    Path("a.toml").write_bytes(b"\xef\xbb\xbfNum_Clients = 20\r\nepsilon = '8/255'\r\n")
    assert read_config(Path("a.toml")) == {"num-clients": 20, "epsilon": "8/255"}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("seed = 1".encode("utf-16"), "not UTF-8"),
        (b"seed = 1\nepsilon = 8/255", "line 2.*single quotes"),
        (b"num_clients = 1\nnum-clients = 2", "num-clients: given twice"),
        (b"[training]\nseed = 1", "training: a table or list"),
        (b"#" * 1_000_001, "too large"),
    ],
    ids=["utf-16", "bare-fraction", "twice", "table", "huge"],
)
def test_unreadable_files_say_why(content, said):
    Path("a.toml").write_bytes(content)
    with pytest.raises(FadeError, match=said):
        read_config(Path("a.toml"))


def test_pairs_need_no_quotes():
    pairs = ["model=cnn7", 'norm = "group"', "budgets=cuts=conv1", "seed=1", "seed=2"]
    assert read_pairs(pairs) == {
        "model": "cnn7",
        "norm": "group",
        "budgets": "cuts=conv1",
        "seed": "2",
    }
    with pytest.raises(FadeError, match="KEY=VALUE"):
        read_pairs(["seed"])
