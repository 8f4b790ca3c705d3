"""docker/install.sh, on a stand-in clone and an index of empty packages."""

import ensurepip
import os
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
from helpers import ROOT

BACKEND = """import shutil
def build_wheel(folder, *_, **__):
    return shutil.copy("fade_flower-1-py3-none-any.whl", folder).rpartition("/")[2]
"""


def wheel(folder, name, version, *needs):
    Path(folder).mkdir(parents=True, exist_ok=True)
    file, info = f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with ZipFile(Path(folder, file), "w") as archive:
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        lines += [f"Requires-Dist: {need}" for need in needs]
        archive.writestr(f"{info}/METADATA", "\n".join(lines))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr(f"{info}/RECORD", "")
    with Path(folder, "index.html").open("a") as page:
        page.write(f'<a href="{file}">{file}</a>')
    return Path(folder, file)


def installed(prefix):
    return {path.stem for path in Path(prefix).glob("lib/*/site-packages/*.dist-info")}


@pytest.mark.slow
@pytest.mark.parametrize("has_torch", [False, True])
@pytest.mark.lengthy
def test_an_extra_keeps_the_torch_and_gets_the_torchvision_that_goes_with_it(tmp_path, has_torch):
    # Left alone, pip would take the newest torchvision, and with it CUDA.
    wheel("pypi/torch", "torch", "3.0", "nvidia-cublas")
    wheel("pypi/nvidia-cublas", "nvidia_cublas", "1")
    wheel("pypi/torchvision", "torchvision", "0.30", "torch==3.0")
    wheel("pypi/torchvision", "torchvision", "0.24", "torch==2.9")
    wheel("pypi/timm", "timm", "2", "torchvision")
    wheel("pypi/uv", "uv", "1")
    own = wheel("cpu/torch", "torch", "2.9+cpu")
    wheel("cpu/torchvision", "torchvision", "0.24+cpu", "torch==2.9")
    wheel("clone", "fade_flower", "1", "ray")
    shutil.copytree(ROOT / "docker", "clone/docker")
    Path("clone/docker/device.txt").write_text("torch>=2.7\nuv")
    Path("clone/backend.py").write_text(BACKEND)
    Path("clone/pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "machine"], check=True)
    [site], bundled = Path("machine/lib").glob("*/*"), Path(ensurepip.__file__).parent / "_bundled"
    if not (pips := list(bundled.glob("pip-*.whl"))):
        pytest.skip("This Python carries no wheel of pip.")
    for file in pips + [own] * has_torch:
        ZipFile(file).extractall(site)
    env = {"PATH": os.defpath, "PYTHON": f"{tmp_path}/machine/bin/python", "PIP_COMPILE": "0"}
    env |= {"PREFIX": f"{tmp_path}/fade", "TORCH_INDEX": (tmp_path / "cpu").as_uri()}
    env |= dict.fromkeys(["PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"], (tmp_path / "pypi").as_uri())
    env |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1"}

    install = ["sh", "clone/docker/install.sh", "device"]
    subprocess.run(install, env=env | {"PIP_FIND_LINKS": str(bundled)}, check=True)
    bare = {pips[0].name.partition("-py3")[0], "fade_flower-1"}
    assert installed("fade") == bare | (set() if has_torch else {"torch-2.9+cpu"})
    before = installed("fade")
    add = ["fade/bin/pip", "install", "-r", "clone/docker/device-timm.txt"]
    subprocess.run(add, env=env, check=True)
    assert installed("fade") == before | {"timm-2", "torchvision-0.24+cpu"}


@pytest.mark.parametrize(
    ("words", "said"),
    [([], "Usage: "), (["timm"], "Usage: "), (["device", "timm,text"], "no extra 'text'. The")],
)
def test_a_wrong_word_is_refused_before_anything_is_made(words, said):
    command, env = ["sh", ROOT / "docker/install.sh", *words], {"PREFIX": "fade"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert said in done.stderr
    assert not Path("fade").exists()
