"""The files in docker/ against the project that they install and start."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from helpers import ROOT
from packaging.requirements import Requirement

from fade_flower.app.cli import joining
from fade_flower.app.launch import fleet_server
from fade_flower.app.launch.app_folder import pack_code
from fade_flower.federation.settings import Settings
from fade_flower.fleet import kit
from fade_flower.fleet.folders import DeviceFolder, ServerFolder

DOCKER = ROOT / "docker"


PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def needs(lines):
    return {need.name: need.specifier for need in map(Requirement, lines)}


def listed(file):
    """The requirements in a file of docker/, with those of the files that it includes."""
    for line in (DOCKER / file).read_text().splitlines():
        if line.startswith("--requirement"):
            yield from listed(line.split()[1])
        elif not line.startswith("#"):
            yield line


def test_the_server_leaves_out_only_ray_and_loads_every_library_of_models():
    wanted = PROJECT["dependencies"] + EXTRAS["privacy"] + EXTRAS["timm"] + EXTRAS["transformers"]
    assert needs(listed("server.txt")) == needs(wanted)
    assert not any("simulation" in line for line in listed("server.txt"))


@pytest.mark.parametrize("extra", [file.stem[7:] for file in sorted(DOCKER.glob("device-*.txt"))])
def test_a_devices_extra_is_the_projects_and_is_in_the_manual(extra):
    # The whole package always has torchvision, so only a device has that extra.
    wanted = EXTRAS.get(extra) or [n for n in PROJECT["dependencies"] if n.startswith(extra)]
    assert list(listed(f"device-{extra}.txt")) == wanted
    assert f"\n| `{extra}` |" in (ROOT / "docs/installing-devices.md").read_text()


@pytest.mark.slow
def test_a_devices_commands_import_nothing_that_its_image_lacks():
    code = "import sys, client_app; from fade_flower.app.cli import main, joining, doctor, trial; "
    loaded = subprocess.check_output([sys.executable, "-c", code + "print(*sys.modules)"], cwd=ROOT)
    homes = packages_distributions()
    used = {home.lower() for name in loaded.decode().split() for home in homes.get(name, ())}
    assert "cryptography" in used
    assert not used & {"ray", "torchvision", "matplotlib", "jinja2", "scipy", "dp_accounting"}


def test_in_the_fleet_each_sees_only_its_own_folder_and_cannot_change_it():
    services = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
    del services["setup"]
    assert len(services) == 4
    for name, service in services.items():
        place = shlex.split(service["command"])[2 if name == "server" else 1]
        status = [f"server-status:{place}/status"] * (name == "server")
        assert service["volumes"] == [f"{name}:{place}:ro", f"{name}-state:/state", *status]
        assert "ports" not in service


@pytest.mark.slow
@pytest.mark.parametrize("index", ["", "https://mirror.invalid/simple"])
def test_pip_forgets_the_bases_index(index):
    Path("pip.conf").write_text("[global]\nextra-index-url = https://gone.invalid\n")
    base = {"PIP_INDEX_URL": "https://gone.invalid", "PIP_CONFIG_FILE": "pip.conf"}
    stages = (DOCKER / "Dockerfile").read_text().split("\nFROM ")[1:]
    assert [stage.split()[0] for stage in stages] == ["${BASE}", "base", "base"]
    line = re.search("^ENV (.*)", stages[0], re.MULTILINE)[1].replace("${PACKAGE_INDEX}", index)
    ours = dict(word.split("=") for word in shlex.split(line))
    code = "from pip._internal.commands import create_command as c; "
    code += "o = c('install').parse_args([])[0]; print(o.index_url, *o.extra_index_urls)"
    [used] = subprocess.check_output([sys.executable, "-c", code], env=base | ours).split()
    assert used.decode() == index if index else b".invalid" not in used


def test_a_jetsons_user_is_in_the_group_render():
    device = yaml.safe_load((DOCKER / "compose.device.yaml").read_text())["services"]["device"]
    assert device["group_add"] == ["video", "${RENDER_GID:-1000}"]
    assert "\nSupplementaryGroups=video render\n" in (DOCKER / "fade-device.service").read_text()


@pytest.mark.parametrize("may_open", [True, False])
def test_a_jetson_that_cannot_open_its_gpu_says_so(tmp_path, monkeypatch, capsys, may_open):
    kit.create(tmp_path / "fleet", ["localhost"], 8443, devices=1)
    Path("renderD128").touch()
    monkeypatch.setattr(joining, "JETSON_MARK", tmp_path)
    monkeypatch.setattr(joining, "GPU_FILES", tmp_path)
    monkeypatch.setattr(os, "access", lambda *_: may_open)
    monkeypatch.setattr(joining, "_await_server", sys.exit)
    with pytest.raises(SystemExit):
        joining.join(lambda: DeviceFolder.read(Path("fleet/device-0"), {"data-dir": str(tmp_path)}))
    assert ("the group render" in capsys.readouterr().out) != may_open


def test_nginx_gets_only_options_that_version_1_18_has(tmp_path, monkeypatch):
    kit.create(tmp_path / "fleet", ["localhost"], 8443, devices=1)
    monkeypatch.setattr(fleet_server, "_find_nginx", lambda: "nginx")
    link = SimpleNamespace(workspace=tmp_path, address="127.0.0.1:1")
    command = fleet_server._nginx_command(
        ServerFolder.find(tmp_path / "fleet"), link, "127.0.0.1:2"
    )
    assert {word for word in command if word.startswith("-")} <= {"-c", "-g", "-p", "-q"}


def test_a_users_model_travels_to_the_devices_with_its_neighbours(tmp_path):
    for name in ("nets/small.py", "nets/key.pem", "blocks.py", "other/tool.py", "app/.keep"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    pack_code(tmp_path / "app", Settings.read({"model": "nets.small:build"}))
    packed = {str(path.relative_to(tmp_path / "app")) for path in tmp_path.glob("app/**/*.*")}
    assert "fade_flower/core/training/attacks.py" in packed
    assert {n for n in packed if "fade_flower" not in n} == {".keep", "blocks.py", "nets/small.py"}


def test_a_hard_limit_allows_no_swap_and_a_killed_job_does_not_end_the_service():
    device = yaml.safe_load((DOCKER / "compose.device.yaml").read_text())["services"]["device"]
    assert device["mem_limit"] == device["memswap_limit"]
    unit = (DOCKER / "fade-device.service").read_text().splitlines()
    assert {"MemorySwapMax=0", "OOMPolicy=continue"} <= set(unit)
