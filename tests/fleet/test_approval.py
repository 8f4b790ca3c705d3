"""Signing and pinning code, and the settings that count as code. No server runs here."""

import io
import json
import shlex
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from flwr.app import Context, RecordDict
from helpers import all_in, tiny, train, write_tree

from fade_flower import FadeError
from fade_flower.app.cli.doctor import Doctor
from fade_flower.app.launch.signing import check_signed, digest_for
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.serving.host import RunHost
from fade_flower.core.hardware import has_gpu_files
from fade_flower.core.models.architecture import Span
from fade_flower.core.models.program import functions
from fade_flower.core.options.choices import Choice
from fade_flower.core.training.objectives import objective_for
from fade_flower.federation.node import hosting
from fade_flower.federation.node.approved import Approved
from fade_flower.fleet import bundles, kit
from fade_flower.fleet.bundles import Bundle
from fade_flower.fleet.device.approval import check_approved
from fade_flower.fleet.folders import DeviceFolder, ServerFolder

APP = """
[tool.flwr.app.components]
serverapp = "server_app:app"
clientapp = "client_app:app"
[tool.flwr.app.config]
model = "cnn7"
"""
FILES = {"pyproject.toml": APP, ".info/CONTENT": "", "client_app.py": "app = 1"}


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.fixture
def fleet():
    kit.create(Path("f").resolve(), ["localhost"], 1, devices=2)
    return Path("f")


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    "change",
    [
        {"client_app.py": "app = 2"},
        {"sitecustomize.py": ""},
        {".info/more.py": ""},
        {"pyproject.toml": APP.replace("client_app:app", "os:getcwd")},
        {"pyproject.toml": APP.replace("cnn7", "mine:build")},
    ],
)
def test_all_that_a_device_would_use_changes_the_hash(change):
    assert Bundle.read(zipped(FILES | change)).digest != Bundle.read(zipped(FILES)).digest


@pytest.mark.parametrize(
    "content",
    [b"", zipped({}), zipped(FILES | {"../x.py": ""}), zipped(FILES | {"x.py": bytes(2**25)})],
    ids=["no archive", "empty", "a path that leads out", "too large"],
)
def test_a_malformed_bundle_is_refused(content):
    with pytest.raises(FadeError, match="cannot be read"):
        Bundle.read(content)


def test_a_signature_holds_for_its_own_hash_and_signer(fleet):
    signer, signers = kit.sign(fleet, "a" * 64), DeviceFolder.read(fleet / "device-1").signers
    kit.create(Path("other").resolve(), ["localhost"], 1, devices=1)
    other = kit.sign(fleet, "b" * 64, Path("other") / kit.SIGNING_KEY)
    first, second = (ServerFolder.find(fleet).signatures(c * 64).read_bytes() for c in "ab")
    assert signers == (signer,)
    assert bundles.is_signed("a" * 64, b"junk\n" + second + first, signers)
    assert not bundles.is_signed("b" * 64, first + second, signers)
    assert bundles.is_signed("b" * 64, second, [signer, other])


@pytest.mark.slow
def test_the_refusal_gives_the_command_that_signs(fleet, fade):
    settings = tiny({"model": "timm:resnet18", "model-options": "drop_rate = 0.1"})
    with pytest.raises(FadeError, match="is not signed") as refusal:
        check_signed(server := ServerFolder.find(fleet), settings)
    assert fade(*shlex.split(str(refusal.value).splitlines()[-1])[1:])[0] == 0
    check_signed(server, settings.model_copy(update={"learning_rate": 1}))
    with pytest.raises(FadeError, match="is not signed"):
        check_signed(server, settings.model_copy(update={"model_options": ""}))
    assert "Did you mean 'model'" in fade("fleet", "sign", fleet, "--set", "modle=x:y")[0]


def test_without_the_authority_nothing_is_signed_or_certified(fleet, fade):
    shutil.rmtree(fleet / "authority")
    with pytest.raises(FadeError, match="Sign on the machine that has the fleet's authority"):
        kit.sign(fleet, "a" * 64)
    assert "cannot be in a group that has a least-group" in fade("fleet", "add", fleet)[1]
    edit(fleet / "device-2/device.toml", "least-group = 0", "least-group = 3")
    assert "it needs" in fade("join", fleet / "device-2")[0]


@pytest.mark.slow
@pytest.mark.parametrize("lacking", ["#", "signers = [] #", 'signers = " " #'])
def test_a_device_that_approves_no_code_refuses_to_join_and_says_how_to_sign(fleet, fade, lacking):
    edit(own := fleet / "device-0/device.toml", "signers =", lacking)
    assert "run `fade fleet sign FLEET`" in fade("join", own.parent, "--data-dir", ".")[0]
    with pytest.raises(FadeError, match="has neither signers nor bundles"):
        Doctor(tiny(), DeviceFolder.read(own.parent), None, "auto").code()
    with pytest.raises(FadeError, match="has not approved this code"):
        check_approved(Bundle.read(zipped(FILES)), DeviceFolder.read(own.parent))


@pytest.mark.slow
def test_signing_prints_the_line_that_such_a_device_lacks(fleet, fade):
    edit(own := fleet / "device-0/device.toml", "signers =", "# signers =")
    edit(own, "bundles = []", fade("fleet", "sign", fleet)[1].splitlines()[-1])
    (device := DeviceFolder.read(own.parent)).check_protections()
    [file] = (fleet / "server/signatures").iterdir()
    assert bundles.is_signed(file.name, file.read_bytes(), device.signers)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("bundles = []", 'bundles = ["627e976e"]', "is no whole hash"),
        ("ssh-ed25519 ", "", "is no public key"),
        ("least-group = 0", "least-group = 2", "from 3 to 16"),
    ],
)
def test_a_slip_in_the_owners_rules_is_an_error(fleet, old, new, said):
    edit(fleet / "device-0/device.toml", old, new)
    with pytest.raises(FadeError, match=said):
        DeviceFolder.read(fleet / "device-0")


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "os:system"},
        {"model": "hf:some/model"},
        {"model": "mine:build", "model-options": "file = '/etc/passwd'"},
        {"objective": "theirs:Loss"},
        {"attack": "fade_flower.core.files:write_whole"},
        {"dataset": "table", "label-column": "notes"},
    ],
)
def test_a_setting_that_names_something_else_is_refused(changes):
    approved = Approved(json.dumps({"model": "mine.py:build", "attack": "pgd"}))
    for allowed in ({}, {"model": "mine:build"}, {"strategy": "calfat"}, {"objective": "trades"}):
        approved.check(tiny(allowed))
    with pytest.raises(FadeError, match="does not list"):
        approved.check(tiny(changes))


def test_so_is_a_job_whose_recipe_does():
    experiment = RunExperiment(settings := tiny())
    job = experiment.job(1, 0, experiment.whole_plan, Span(0, 7))
    stage = replace(job, recipe=replace(job.recipe, objective=Choice("theirs:Loss")))
    Approved("{}").check(settings, [job])
    with pytest.raises(FadeError, match="objective: the bundle"):
        Approved("{}").check(settings, [replace(job, stages=(stage,))])


def test_a_job_cannot_import_a_module_by_its_bare_name():
    Path("planted.py").write_text("raise SystemExit")
    with pytest.raises(FadeError, match="there is no 'planted'"):
        objective_for(Choice("planted"))


def test_a_device_tells_its_classes_only_from_a_column_that_was_signed():
    write_tree("images", classes=["a"], count=3)
    rows = "".join(f"images/a/{n}.png,kind {n % 2},secret {n}\n" for n in range(3))
    Path("train.csv").write_text(f"file,kind,notes\n{rows}")
    own = {"partition-id": 0, "data-dir": "train.csv", "approved": '{"label-column": "kind"}'}

    def classes(column):
        context = Context(0, 0, own, RecordDict(), {"dataset": "table", "label-column": column})
        return RunHost.of(context).node_info().holdings.classes

    assert list(classes("kind")) == ["kind 0", "kind 1"]
    with pytest.raises(FadeError, match="does not list 'notes'"):
        classes("notes")
    assert digest_for({"label-column": "kind"}) != digest_for({})


def test_a_models_program_can_call_nothing_that_takes_a_function():
    assert "torch.Tensor.add" in functions()
    assert not {f"torch.Tensor.{name}" for name in ("apply_", "register_hook")} & {*functions()}


def test_a_device_that_trains_beside_its_gpu_is_pointed_out(fleet, fade, monkeypatch, log):
    assert not has_gpu_files(Path())
    Path("dev").mkdir()
    Path("dev/nvidia0").touch()
    monkeypatch.setattr(hosting, "has_gpu_files", lambda: has_gpu_files(Path()))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv("FADE_FLEET_STATUS", str(fleet / "server/status"))
    train("run", all_in(1, device="auto", num_server_rounds=1), nodes=[{"partition-id": 0}])
    assert "Client 0 has a GPU, but cannot use it" in log.text
    printed = fade("fleet", "status", fleet)[1]
    assert "Client 0 has a GPU, but trains on its CPU" in printed
    assert printed.count("never") == 2


def test_a_private_run_leaves_no_trace_of_who_trained_in_the_status(fleet, fade, monkeypatch, log):
    monkeypatch.setenv("FADE_FLEET_STATUS", str(fleet / "server/status"))
    given = all_in(2, num_server_rounds=1, norm="group", dp_noise_multiplier=1)
    train("run", given, nodes=[{"partition-id": n} for n in range(2)])
    devices = json.loads(fade("fleet", "status", fleet, "--json")[1])
    assert [(each["trains_on"], each["round"]) for each in devices] == [("cpu", None)] * 2
