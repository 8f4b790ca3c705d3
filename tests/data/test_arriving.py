"""A device's data while files arrive, change and go."""

import io
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from helpers import metrics, random_images, save_image, summary, tiny, train, write_tree
from PIL import Image

from fade_flower import FadeError
from fade_flower.app.data import catalogue, pictures, slots
from fade_flower.app.data.cache import decoded_root, forget_images
from fade_flower.app.data.findings import as_device
from fade_flower.app.data.loading import load_device_data
from fade_flower.app.data.reader import Reader
from fade_flower.app.data.text_reader import TextReader
from fade_flower.app.serving.host import RunHost
from fade_flower.core.data.samples import DataSpec
from fade_flower.federation.census import Census

FOLDER = {"dataset": "folder"}
SETTINGS, SPEC = tiny(FOLDER), DataSpec((3, 12, 12), ("ant", "bee", "cat"))
NEW = random_images(200, seed=9)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(catalogue, "NANOSECONDS_TO_SETTLE", 0)


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that Pillow has been given."""
    found, real = set(), pictures.opened
    monkeypatch.setattr(pictures, "opened", lambda f, *a: found.add(Path(f).name) or real(f, *a))
    return found


def sets_of(data):
    parts = data.train, data.validation, data.test
    return [sorted(zip(p.labels.tolist(), map(bytes, p.pixels()), strict=True)) for p in parts]


def read(spec=SPEC, place="a"):
    with as_device(lambda _: None) as findings:
        return sets_of(load_device_data(place, 0, SETTINGS, spec)), findings


def assert_holds_the_folder():
    files = ((n, f) for n, name in enumerate(SPEC.classes) for f in Path("a", name).glob("*.png"))
    expected = sorted((label, Image.open(file).tobytes()) for label, file in files)
    assert sorted(each for part in read()[0] for each in part) == expected
    [pixels] = decoded_root().rglob("pixels")
    assert pixels.stat().st_size == len({image for _, image in expected}) * 12 * 12 * 3


def host(config=None, **own):
    node = {"partition-id": 0, "data-dir": "a", "state-dir": "state"} | own
    return RunHost.of(Context(1, 1, node, RecordDict(), FOLDER | (config or {})))


def jpeg(pixels, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def test_only_new_pictures_are_decoded_and_deleted_ones_leave_the_cache(opened):
    write_tree("a"), read(), opened.clear()
    gone = Image.open("a/ant/0.png").tobytes()
    save_image(NEW[0], "a/bee/new.png"), save_image(NEW[1], "a/cat/1.png")
    for number in range(4):
        Path(f"a/ant/{number}.png").unlink()
    Path("a/ant/5.png").rename("a/cat/moved.png"), shutil.copy("a/bee/2.png", "a/bee/copy.png")
    assert_holds_the_folder()
    assert opened == {"new.png", "1.png"}
    assert not any(gone in f.read_bytes() for f in decoded_root().rglob("*") if f.is_file())


def test_an_unchanged_folder_is_neither_read_nor_written(opened, monkeypatch):
    write_tree("a"), Path("a/ant/bad.jpg").write_text("?"), host().data(SETTINGS, SPEC)

    def written():
        files = (*decoded_root().rglob("*"), *Path("state").iterdir())
        return {f: f.stat().st_mtime_ns for f in files if f.is_file() and f.suffix != ".lock"}

    before = written()
    opened.clear(), monkeypatch.delattr(catalogue, "reading")
    host().data(SETTINGS, SPEC)
    assert (written(), opened) == (before, set())


def test_a_file_that_is_replaced_with_its_size_and_time_is_noticed():
    save_image(NEW[0], file := Path(write_tree("a"), "ant/0.png"))
    before, _ = file.stat(), read()
    save_image(NEW[1], file), os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    assert_holds_the_folder()


def test_the_cache_keeps_one_size_and_can_be_forgotten():
    write_tree("a"), read(DataSpec((1, 8, 8), SPEC.classes))
    assert_holds_the_folder()
    forget_images(Path("a").resolve())
    assert not [path for path in decoded_root().iterdir() if path.is_dir()]


@pytest.mark.parametrize(("state", "caches"), [(".", 1), ("state", 2)])
def test_a_cache_of_the_devices_own_keeps_no_earlier_data_dir(state, caches):
    for name in "aab":
        node = host(**{"data-dir": write_tree(name), "state-dir": state})
        node.holdings(), node.data(SETTINGS, SPEC)
    assert len(list(decoded_root().rglob("pixels"))) == caches


def test_a_job_that_is_still_at_work_keeps_its_pixels():
    write_tree("a")
    before = sets_of(earlier := load_device_data("a", 0, SETTINGS, SPEC))
    shutil.rmtree("a/ant"), save_image(NEW[0], "a/bee/new.png"), read()
    assert sets_of(earlier) == before
    del earlier
    assert_holds_the_folder()


def test_no_image_changes_its_set_as_others_arrive():
    sets = {}
    for number, image in enumerate(NEW[:40]):
        save_image(image, f"a/{SPEC.classes[number % 3]}/{-number}.png")
        for use, part in enumerate(read()[0]):
            assert all(sets.setdefault(each, use) == use for each in part)
    # Even a held-out image that is all the device has stays where it is.
    label, pixels = next(each for each, use in sets.items() if use == 2)
    save_image(Image.frombytes("RGB", (12, 12), pixels), f"b/{SPEC.classes[label]}/0.png")
    data = load_device_data("b", 0, SETTINGS, SPEC)
    assert len(data.test) == 1
    with pytest.raises(FadeError, match="trains once more arrive"):
        data.shard(0)


def die_at(owner, name, call):
    """Read in a process that is killed just after so many calls of a function."""
    real, calls = getattr(owner, name), []

    def deadly(*arguments):
        result = real(*arguments)
        calls.append(name)
        return os.kill(os.getpid(), signal.SIGKILL) if len(calls) == call else result

    def work():
        setattr(owner, name, deadly)
        catalogue.SECONDS_BETWEEN_COMMITS = call % 2 * 10
        read()

    (process := multiprocessing.get_context("fork").Process(target=work)).start()
    process.join()
    return process.exitcode == -signal.SIGKILL


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("place", [(slots.Slots, "write"), (catalogue.Catalogue, "commit")])
def test_a_kill_at_any_step_leaves_the_cache_sound(place):
    write_tree("a", count=15), read()
    for call in range(1, 7):
        for file in sorted(Path("a").glob("*/?.png"), key=lambda file: file.name)[:4]:
            file.unlink()
        save_image(NEW[call], f"a/bee/new{call}.png")
        save_image(NEW[-call], f"a/cat/new{call}.png")
        assert die_at(*place, call) or call > 2
        assert_holds_the_folder()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_file_that_kills_three_jobs_is_left_out():
    write_tree("a"), read(), save_image(NEW[0], "a/ant/huge.png")
    assert [die_at(catalogue, "surveyed", 1) for _ in range(4)] == [True, True, True, False]
    assert "3 jobs died" in read()[1].unreadable["a/ant/huge.png"]


def test_a_damaged_catalogue_begins_anew():
    write_tree("a"), read()
    next(decoded_root().rglob("catalogue")).write_bytes(b"?" * 5000)
    with pytest.raises(FadeError, match="catalogue"):
        read()
    assert_holds_the_folder()


PHOTO = random_images(1, (64, 64, 3))[0]
CUTS = {
    "cut": lambda whole: whole[: len(whole) * 3 // 4],
    "given its size": lambda whole: whole[: len(whole) * 3 // 4].ljust(len(whole), b"\0"),
    "closed early": lambda whole: whole[: len(whole) * 3 // 4] + b"\xff\xd9",
    "empty": lambda whole: b"",
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_half_a_file_is_left_out_until_it_is_whole(cut, kind):
    # The comment stands for a preview, which has an end of its own.
    Image.fromarray(PHOTO).save(whole := io.BytesIO(), kind, comment=jpeg(NEW[0]))
    (file := Path(write_tree("a"), "ant/new.jpg")).write_bytes(CUTS[cut](whole.getvalue()))
    assert (read()[1].examples, list(read()[1].unreadable)) == (30, ["a/ant/new.jpg"])
    file.write_bytes(whole.getvalue())
    assert (read()[1].examples, read()[1].unreadable) == (31, {})


def test_unusual_jpegs_that_are_whole_are_taken():
    framed = PHOTO.copy()
    framed[32:] = 128
    whole = jpeg(framed), jpeg(framed[..., 0]), jpeg(framed, progressive=True)
    for number, content in enumerate([*whole, jpeg(PHOTO) + b"a video" + bytes(99)]):
        Path(write_tree("a"), f"ant/{number}.jpg").write_bytes(content)
    assert (read()[1].examples, read()[1].unreadable) == (34, {})


@pytest.mark.parametrize("step", [(catalogue, "surveyed"), (pictures, "decoded")])
@pytest.mark.parametrize("change", [Path.unlink, lambda file: save_image(NEW[1], file)])
def test_a_file_that_changes_while_it_is_read_waits_for_the_next_round(monkeypatch, step, change):
    write_tree("a"), read(), save_image(NEW[0], "a/ant/new.png")
    with monkeypatch.context() as patch:
        real = getattr(*step)
        patch.setattr(*step, lambda file, *more: (real(file, *more), change(Path(file)))[0])
        _, found = read()
    assert (found.examples, list(found.unreadable)) == (30, ["a/ant/new.png"])
    assert_holds_the_folder()


def test_a_full_disk_leaves_out_only_the_new_images(monkeypatch):
    write_tree("a"), read(), save_image(NEW[0], "a/ant/new.png")
    with monkeypatch.context() as patch:
        patch.setattr(slots, "SPARE_BYTES", 2**60)
        assert "lacks room" in read()[1].unreadable["a/ant/new.png"]
    assert_holds_the_folder()


def test_a_class_needs_a_whole_image_and_a_pipe_is_not_waited_for():
    write_tree("a"), Path("a/dog").mkdir(), Path("a/elk").mkdir(), os.mkfifo("a/elk/0.png")
    Path("a/elk/1.png").touch(), Path("a/elk/loop.png").symlink_to("loop.png")
    assert host().holdings().classes == SPEC.classes
    assert Census.read(Path("state")) == Census(examples=30, unreadable=3)


def test_a_device_with_nothing_says_so_and_recovers(log):
    write_tree("a"), read(), shutil.rmtree("a")
    Path("a/ant").mkdir(parents=True), Path("a/ant/secret.jpg").touch()
    for ask in (host().holdings, lambda: host().data(SETTINGS, SPEC)):
        with pytest.raises(FadeError, match="no training images that it can read") as refusal:
            ask()
        assert "secret" not in str(refusal.value)
    assert "secret.jpg" in log.text
    assert not list(decoded_root().rglob("pixels"))
    write_tree("a", ["dog"])
    with pytest.raises(FadeError, match="no training images that this run can use"):
        host().data(SETTINGS, SPEC)
    assert Census.read(Path("state")) == Census(examples=0, unreadable=1, other_class=10)
    write_tree("a")
    assert_holds_the_folder()


def test_the_log_has_the_counts_only_when_they_change(log):
    def logged():
        log.clear(), host().data(SETTINGS, SPEC)
        return log.text

    write_tree("a"), Path("a/ant/notes.txt").touch()
    assert "notes.txt" in logged()
    Path("a/ant/bad.jpg").touch(), write_tree("a", ["dog"], 2, seed=1), Path("a/bee/b.txt").touch()
    said = logged()
    assert f"1 in all: {Path.cwd()}/a/ant/bad.jpg (no known format)" in said
    assert "2 in all: 2 of 'dog'" in said
    assert "notes.txt" not in said
    assert Census.read(Path("state")) == Census(examples=30, unreadable=1, other_class=2)
    save_image(NEW[0], "a/ant/new.png")
    assert not logged()
    Path("a/ant/bad.jpg").unlink(), shutil.rmtree("a/dog")
    assert "left out any more" in logged()


def test_the_census_shows_nothing_of_a_private_run_and_little_under_least_group(log):
    write_tree("a", [*SPEC.classes, "dog"]), Path("a/ant/bad.jpg").touch()
    host(**{"least-group": 3}).data(SETTINGS, SPEC)
    assert Census.read(Path("state")) == Census(unreadable=1)
    private = {"dp-epsilon": 0.5}
    host(private).holdings()
    joined = Path("state/census.json").stat().st_mtime_ns
    Path("a/ant/worse.jpg").touch()
    host(private).data(tiny(FOLDER | {"norm": "group", "data-dir": "a"} | private), SPEC)
    assert Census.read(Path("state")) == Census()
    assert Path("state/census.json").stat().st_mtime_ns == joined
    assert "worse.jpg" in log.text


def test_the_doctor_names_what_is_left_out_and_leaves_a_runs_pixels(opened):
    write_tree("a"), Path("a/ant/bad.jpg").touch(), read()
    dataset, [note] = Reader().alone("a", tiny(FOLDER | {"image-size": 8}))
    assert (len(dataset.train), "a/ant/bad.jpg" in note) == (30, True)
    opened.clear(), read()
    assert not opened
    Path("b/ant").mkdir(parents=True), Path("b/ant/bad.jpg").touch()
    with pytest.raises(FadeError, match=r"no training images.*b/ant/bad\.jpg"):
        Reader().alone("b", SETTINGS)


def test_arrays_of_another_class_are_left_out():
    np.savez("a.npz", x=NEW[:30], y=["ant", "dog", "cat"] * 10)
    sets, found = read(place="a.npz")
    assert sorted(label for part in sets for label, _ in part) == [0] * 10 + [2] * 10
    assert found.other_classes == {"dog": 10}


def test_a_table_of_images_loses_only_its_bad_rows(opened):
    write_tree("a")
    rows = "".join(f"a/{name}/{n}.png,{name}\n" for name in SPEC.classes for n in range(9))
    bad = "a/ant/late.png,ant\na/ant/0.png,bee\na/ant/9.png,\na/bee/9.png,dog\na/cat/9.png,ca"
    Path("train.csv").write_text(f"file,label\n{rows}{bad}")
    _, found = read(place="train.csv")
    assert sorted(found.unreadable) == [f"line {n} of train.csv" for n in (29, 30, 31, 33)]
    assert (found.examples, found.other_classes) == (27, {"dog": 1})
    opened.clear(), save_image(NEW[0], "a/ant/late.png")
    Path("train.csv").write_text(f"file,label\n{rows}{bad}t\n")
    assert read(place="train.csv")[1].examples == 29
    assert opened == {"late.png", "9.png"}


@pytest.mark.parametrize(
    ("name", "head", "row", "bad"),
    [
        (
            "train.csv",
            b"text,label\n",
            b'"%s, then",%s\n',
            [b'"cut,ant\n', b"a,b,ant\n", b"caf\xc3,ant\n", b"no label\n", b"a,ant|bee\n", b"a,b"],
        ),
        (
            "train.jsonl",
            b"",
            b'{"text": "%s, then", "label": "%s"}\n',
            [b'{"label": "ant"}\n', b"\0\0\n", b'{"text": [], "label": "ant"}\n', b'{"text": "a'],
        ),
    ],
)
def test_a_table_of_texts_loses_only_its_bad_rows(name, head, row, bad):
    labels = [b"ant", b"dog", b"bee", b"ant", b"bee", b"ant"][: len(bad)]
    lines = (row % (b"%d" % n, label) + bad[n] for n, label in enumerate(labels))
    Path(name).write_bytes(head + b"".join(lines))
    with as_device(lambda _: None) as found:
        dataset = TextReader().on_device(name, SETTINGS, DataSpec((8,), SPEC.classes))
    assert dataset.train.texts() == [f"{n}, then" for n in range(len(bad)) if n != 1]
    assert (len(found.unreadable), found.other_classes) == (len(bad), {"dog": 1})


@pytest.mark.slow
def test_a_run_goes_on_and_resumes_while_files_and_classes_arrive(log):
    given = FOLDER | {"num-clients": 1, "clients-per-round": 1, "budgets": "full"}
    nodes = [{"partition-id": 0, "data-dir": write_tree("a"), "state-dir": "state"}]
    Path("a/ant/bad.jpg").touch()

    def arriving(app, message, context):
        if message.metadata.message_type == "train":
            write_tree("a", ["dog"], seed=1), save_image(NEW[0], "a/bee/new.png")
        return app(message, context)

    run = train("run", given | {"schedule-rounds": 3}, nodes=nodes, through=arriving)
    assert Census.read(Path("state")) == Census(examples=31, unreadable=1, other_class=10)
    train("run", {"resume": True, "num-server-rounds": 3}, nodes=nodes, base=given)
    assert [line["clients"] for line in metrics(run)] == [[0]] * 3
    assert summary(run)["images"]["classes"] == list(SPEC.classes)
    assert "Client 0 leaves out the classes that the run does not have: 'dog'" in log.text
