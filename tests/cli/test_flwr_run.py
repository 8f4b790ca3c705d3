"""What Flower's own command and its users expect of an app folder."""

import re
import subprocess
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from flwr.cli.app_cmd.publish import _collect_file_paths, _validate_description, _validate_files
from flwr.cli.build import build_fab_from_files
from flwr.cli.config_utils import load_and_validate
from flwr.cli.utils import collect_files
from flwr.common import constant
from flwr.common.config import fuse_dicts, parse_config_args
from flwr.supercore import error
from helpers import ROOT, train

from fade_flower.app.launch.app_folder import lay_out, merged, named_configs
from fade_flower.app.launch.superlink import flowers_environment
from fade_flower.app.runs.resuming import new_settings
from fade_flower.app.serving.runtime import settings_of
from fade_flower.federation.settings.presets import PRESETS
from fade_flower.federation.wire.error_codes import ApiErrorCode, ErrorCode


def test_a_new_folder_passes_flowers_checks_for_publishing(fade):
    assert fade("new", "my-app")[0] == 0
    app = Path("my-app").resolve()
    config, warnings = load_and_validate(app / "pyproject.toml", check_module=False)
    assert not warnings
    _validate_description(config["project"]["description"])
    _validate_files(files := _collect_file_paths(app))
    assert {"LICENSE", "server_app.py", "client_app.py"} <= {file.name for file in files}
    assert build_fab_from_files(collect_files(app))[1].fab_format_version == 1


@pytest.mark.parametrize("preset", ["few-rounds", "little-arithmetic", "cheap-attack"])
def test_pairs_choose_any_strategy_with_any_preset(preset):
    lay_out(Path("app"), ROOT)
    defaults = tomllib.loads(Path("app/pyproject.toml").read_text())["tool"]["flwr"]["app"][
        "config"
    ]
    for strategy in PRESETS.keys() - {"fedmkd"}:  # It trains no classifier, which these are for.
        lines = (named_configs()[name].read_text().splitlines() for name in (strategy, preset))
        pairs = [
            each.replace(" = ", "=")
            for own in lines
            for each in own
            if " = " in each and each[0] != "#"
        ]
        overrides = parse_config_args([" ".join(pairs)])
        grid = SimpleNamespace(run=SimpleNamespace(override_config=overrides))
        chosen = settings_of(grid, SimpleNamespace(run_config=fuse_dicts(defaults, overrides)))
        assert chosen == new_settings(merged(strategy, preset)), pairs


def test_a_run_says_how_its_nodes_relate_to_its_clients(log):
    train("run", {"num-server-rounds": 1}, nodes=2)
    assert "2 simulated nodes (num-supernodes) share the clients (num-clients)" in log.text


@pytest.mark.slow
def test_flowers_command_gives_the_upgrade_step_for_an_earlier_app_file():
    lay_out(Path("app"), ROOT)
    Path("app/server_app.py").write_text("from fade_flower.server import rounds\napp = rounds\n")
    environment = flowers_environment(Path("flwr").resolve())
    done = subprocess.run(
        ["flwr", "build"], cwd="app", env=environment, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "Run `fade new` for a fresh folder" in done.stderr


@pytest.mark.parametrize(
    ("codes", "flowers"), [(ErrorCode, constant.ErrorCode), (ApiErrorCode, error.ApiErrorCode)]
)
def test_our_error_codes_are_flowers(codes, flowers):
    ours = {name: code for name, code in vars(codes).items() if name.isupper()}
    assert ours == {name: getattr(flowers, name) for name in ours}


def test_flowers_private_names_are_in_one_place():
    private = re.compile(r"^ *(from|import) flwr\b(?!\.(app|serverapp|clientapp)\b)", re.MULTILINE)
    files = (ROOT / "fade_flower").rglob("*.py")
    assert {f.parent.name for f in files if private.search(f.read_text())} == {"internals"}
