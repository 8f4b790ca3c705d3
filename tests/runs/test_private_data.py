"""What a run writes of the user's data, and what it claims about it."""

import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from helpers import random_images, save_image, summary, tiny, train, write_tree

from fade_flower import FadeError
from fade_flower.app.data.cache import decoded_root
from fade_flower.app.data.device_folders import write_device_folders
from fade_flower.app.data.loading import load_data
from fade_flower.app.report.data_sections import _png, data_sections
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.runs.data_warnings import data_warnings
from fade_flower.app.runs.fingerprint import fingerprint_facts, is_same_data
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.privacy_claim import START, privacy_claim
from fade_flower.app.runs.recording import recording
from fade_flower.app.serving.host import RunHost
from fade_flower.federation.node.client_store import ClientStore

OWN = {"dataset": "folder", "data-dir": "a.npz", "split": "iid", "budgets": "full", "epsilon": 0}
OWN |= {"num-clients": 3, "clients-per-round": 3, "num-server-rounds": 1, "local-steps": 1}
OWN |= {"norm": "group", "strategy": "fedavg"}
PRIVATE = {"dp-noise-multiplier": 1}
IMAGES = random_images(66)


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("XDG_CACHE_HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    save(IMAGES[:60])


def save(images, path="a.npz", **more):
    np.savez(path, x=images, y=np.arange(len(images)) % 2, **more)


def begun(name, changes=None, **facts):
    """The folder of a run that has recorded its data, with weights that nothing has trained."""
    experiment = RunExperiment(tiny(OWN | {"output-dir": name} | (changes or {})))
    with recording(experiment, Path()) as folder:
        folder.save_model(experiment.start_tensors(), 1)
        folder.update_summary(**facts)
    return folder


def open_to_others(folder):
    paths = [folder, *folder.rglob("*")]
    return [p for p in paths if p.suffix != ".lock" and stat.S_IMODE(p.stat().st_mode) & 0o077]


def cached_copies(image):
    return [
        f for f in decoded_root().rglob("*") if f.is_file() and image.tobytes() in f.read_bytes()
    ]


def left_by_an_earlier_release():
    (entry := decoded_root() / "0123" / "4567").mkdir(parents=True)
    (entry / "pixels").write_bytes(IMAGES.tobytes())
    for path in (entry / "pixels", entry, entry.parent, decoded_root()):
        path.chmod(0o755)


def test_only_their_owner_may_read_the_cache_a_clients_state_and_devices_folders():
    left_by_an_earlier_release()
    write_device_folders(load_data(tiny(OWN)), Path("devices").resolve())
    ClientStore(Path("state")).save(0, 1, {}, spare=0)
    assert len(cached_copies(IMAGES[0])) == 2
    assert [open_to_others(f) for f in (decoded_root(), Path("devices"), Path("state"))] == [[]] * 3


@pytest.mark.parametrize("split", ["by-folder", "iid"])
def test_a_withdrawn_clients_images_leave_the_cache_and_all_sets(split):
    for client in range(3):
        write_tree(f"moved/site{client}", count=8, seed=client)
    given = OWN | {"data-dir": "sites", "split": split}
    left_by_an_earlier_release()
    load_data(tiny(given | {"data-dir": "moved"}))
    Path("moved").rename("sites")
    load_data(tiny(given | {"image-size": 8}))
    other_data, before = load_data(tiny(OWN | {"image-size": 6})), load_data(tiny(given))
    gone = random_images(24, seed=1) if split == "by-folder" else before.shard(1).pixels()
    assert all(map(cached_copies, gone))

    after = load_data(tiny(given | {"withdrawn": "1"}))
    assert not any(map(cached_copies, gone))
    files = {str(file) for file in decoded_root().rglob("pixels")}
    assert files == {str(data.train.store.filename) for data in (after, other_data)}
    assert after.fingerprint == before.fingerprint
    assert np.array_equal(after.shard(2).pixels(), before.shard(2).pixels())
    theirs = {image.tobytes() for image in gone}
    for then, now in ((before.test, after.test), (before.validation, after.validation)):
        rest = [image for image in then.pixels() if image.tobytes() not in theirs]
        assert np.array_equal(now.pixels(), rest)


@pytest.mark.parametrize("protection", [PRIVATE, {"secure-aggregation": True}, {"withdrawn": "0"}])
def test_a_page_shows_no_example_beside_a_run_that_protects_them(protection):
    plain, protected = begun("plain"), begun("protected", protection)
    hidden = [], ["The clients' images are kept private, so none are shown."]
    pages = [(plain, [protected]), (protected, [])]
    for shown, beside in pages[: 1 if "withdrawn" in protection else 2]:
        examples, rest = data_sections(shown, "it", beside)
        assert (examples, [section.text for section in rest]) == hidden


@pytest.mark.slow
def test_a_withdrawal_takes_the_clients_images_out_of_both_reports(fade):
    for client in range(3):
        write_tree(f"sites/site{client}", count=6, seed=client)
    first = train("first", OWN | {"data-dir": "sites", "split": "by-folder", "report": True})
    data = load_data(RunFolder(first).read_settings())
    pictures = np.array([_png(image) for image in data.test.inputs("cpu")])

    def quoted(run):
        page = Path(run, "report.html").read_text()
        return set(data.owners_of(data.test)[[each in page for each in pictures]])

    client, *others = sorted(quoted(first))
    assert not open_to_others(first / "report.html")
    assert not fade("withdraw", first, client, "--out", "second", "--runtime", "local")[0]
    assert quoted("first") == quoted("second") == set(others) != set()
    assert not any(map(cached_copies, random_images(18, seed=client)))


def test_a_seal_tells_its_owner_of_a_change_and_others_nothing(monkeypatch):
    private = tiny(OWN | PRIVATE)
    first, second = (fingerprint_facts("0123abcd", private) for _ in range(2))
    assert first["data_fingerprint"] == ""
    assert not set(first["data_seal"].values()) & set(second["data_seal"].values())
    assert [is_same_data(first, each, private) for each in ("0123abcd", "0123abce")] == [
        True,
        False,
    ]
    assert is_same_data({"data_fingerprint": ""}, "0123abcd", private) is None
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another-account").resolve()))
    assert [is_same_data(first, each, private) for each in ("0123abcd", "0123abce")] == [None] * 2
    assert not open_to_others(Path("another-account/fade-flower"))


@pytest.mark.slow
def test_a_private_run_notices_changed_data_and_keeps_its_counts_to_its_log(fade, caplog):
    save(np.concatenate([IMAGES[:60], IMAGES[:2]]))
    run = train("run", OWN | PRIVATE)
    fingerprint = load_data(tiny(OWN)).fingerprint
    assert "images that are duplicates of others: 2." in caplog.text
    assert summary(run)["duplicates"] is None
    for file in filter(Path.is_file, run.iterdir()):
        assert fingerprint.encode() not in file.read_bytes()
        assert b"duplicates of others" not in file.read_bytes()
    save(IMAGES)
    with pytest.raises(FadeError, match="the images have changed since the run"):
        train(run, OWN | PRIVATE | {"resume": True, "num-server-rounds": 2})
    assert "These are not the images that the run had" in fade("evaluate", run)[1]


@pytest.mark.slow
def test_devices_count_their_duplicates_and_test_small_classes():
    save(IMAGES[:4], "0.npz")
    save(np.concatenate([IMAGES[4:20], IMAGES[4:6]]), "1.npz", x_test=IMAGES[6:9], y_test=[0, 1, 0])
    save(IMAGES[20:21], "2.npz")
    nodes = [{"partition-id": n, "data-dir": f"{n}.npz"} for n in range(3)]
    run = train("run", OWN | {"data-dir": "", "test-samples": 0}, nodes=nodes)
    counts = {"repeated": 2, "not_trained_on": 3, "not_held_out": 0, "trained_and_tested": 0}
    assert summary(run)["duplicates"] == counts
    assert "own test or validation set: 3." in (run / "model-card.md").read_text()

    np.savez("1.npz", x=IMAGES[4:7], y=[2, 2, 2])
    run = train("small", OWN | {"data-dir": "", "test-samples": 0}, nodes=nodes)
    # One of each class. Their buckets are 367, 538 and 65. The third device's 276 is held out too.
    assert summary(run)["samples"] == 4
    assert summary(run)["held_out"] == {"0": [400, 400], "1": [550, 550], "2": [100, 190]}


def test_a_run_warns_if_its_start_weights_may_know_its_test_set():
    def warns(name, start, **changes):
        folder = begun(name, {"start-weights": start} | changes)
        found = data_warnings(folder.read_summary(), folder.read_settings())
        return any("may have been trained on many of the test images" in each for each in found)

    begun("by-content"), begun("by-position", {"hold-out": "position"})
    assert not warns("a", "by-position", **{"hold-out": "position"})
    assert warns("b", "by-position/model.safetensors")
    assert warns("c", "b")
    save(IMAGES)
    assert not warns("d", "by-content", seed=5, **{"validation-share": 0.4})
    assert warns("e", "by-position", **{"hold-out": "position"})
    save(IMAGES[:50], x_test=IMAGES[50:60], y_test=[0, 1] * 5)
    assert warns("f", "by-content")
    begun("own-test")
    save(IMAGES[:40], x_test=IMAGES[50:60], y_test=[0, 1] * 5)
    assert not warns("g", "own-test")
    save(IMAGES[10:60], x_test=IMAGES[:10], y_test=[0, 1] * 5)
    assert warns("h", "own-test")


def test_a_run_counts_the_test_images_that_a_client_once_had_to_train_on():
    given = {"data-dir": "sites", "split": "by-folder"}
    [tested] = load_data(tiny(OWN)).test[:1].pixels()
    for client in range(2):
        write_tree(f"sites/site{client}", "01", count=30, seed=client + 1)
    save_image(tested, "sites/site2/0/only.png")
    assert len(load_data(tiny(OWN | given)).shard(2)) == 1
    begun("first", given)
    assert not begun("same", given | {"start-weights": "first"}).read_summary()[START]["spared"]
    write_tree("sites/site2", "01", count=5, seed=3)
    grown = begun("grown", given | {"start-weights": "same"})
    [warning] = data_warnings(grown.read_summary(), grown.read_settings())
    assert "trained on up to 1 of the test images" in warning


def test_a_device_closes_its_old_state_and_forgets_its_images_once_it_is_withdrawn():
    for name in ("frozen", "0" * 32, "not-ours"):
        Path("state", name).mkdir(0o755, parents=True)
    load_data(tiny(OWN))
    node = {"partition-id": 1, "data-dir": "a.npz", "state-dir": "state", "least-group": 3}
    for withdrawn, copies in (("0, 11", 1), ("0, 1", 0)):
        said = RunHost.of(Context(1, 1, node, RecordDict(), {"withdrawn": withdrawn})).node_info()
        assert len(cached_copies(IMAGES[0])) == copies
    assert said.holdings.ranges == ()
    assert open_to_others(Path("state")) == [Path("state"), Path("state/not-ours")]


def test_an_epsilon_is_claimed_only_as_far_as_the_start_weights_allow():
    spent = {"privacy": {"epsilon": 1.5, "delta": 1e-5}}

    def claim(name, start, **changes):
        given = PRIVATE | {"start-weights": start} | changes
        return privacy_claim(begun(name, given, **spent).read_summary())

    begun("plain")
    shutil.copy("plain/model.safetensors", "bare.safetensors")
    save(IMAGES[::-1], "other.npz")
    shutil.copy("a.npz", "copy.npz")
    assert claim("a", "").startswith("Each client's data is differentially private")
    assert claim("b", "plain", **{"data-dir": "copy.npz"}).startswith("The model is not")
    save(IMAGES)
    assert claim("c", "plain").startswith("The model is not differentially private")
    assert claim("d", "c").startswith("The model is not differentially private")
    assert "have spent epsilon 3 at delta 2e-05" in claim("e", "a")
    assert "have spent epsilon 4.5 at delta 3e-05" in claim("f", "e")
    assert claim("g", "plain", **{"data-dir": "other.npz"}).startswith("If the start-weights")
    assert claim("h", "bare.safetensors").startswith("If the start-weights")
    assert claim("i", "h").startswith("If the earliest start-weights")
    assert claim("j", "i").startswith("If the earliest start-weights")
    assert claim("k", "f").startswith("This run and those behind")
