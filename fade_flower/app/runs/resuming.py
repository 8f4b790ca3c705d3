"""Which settings a run goes by, given what was asked for and what its folder already holds."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from fade_flower.app.runs.folder import NOT_STORED, RUNS, RunFolder
from fade_flower.core.options import values
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.choices import GIVEN_SPLITS, OWN_DATASETS
from fade_flower.federation.settings.own_names import with_parent
from fade_flower.federation.settings.schema import DEFAULTS
from fade_flower.federation.settings.tasks import IN_A_TEST, modality_of, task_in

# Another machine may run with others of these, and mean the same run.
OF_THE_MACHINE = {*NOT_STORED, "data-dir", "device", "report", "loggers", "tensorboard"}
OF_THE_MACHINE |= {"client-timeout", "cuda-graphs", "compile", "clients-at-once"}
# These say where and how patiently to train, not what, so a resumed run may change them.
FREE_ON_RESUME = {
    *OF_THE_MACHINE,
    *IN_A_TEST,
    *("num-server-rounds", "round-deadline", "min-replies", "max-samples", "update-bound"),
    *("secure-range", "withdrawn", "keep-every", "collapse-guard"),
    *("evaluate-every", "evaluate-samples", "evaluate-beside", "test-samples"),
}
CLIENTS_PLACE = {"dataset", "dataset-options", "data-dir", "split", "num-clients"}
CLIENTS_PLACE |= {"file-column", "label-column", "client-column"}
ONE_A_ROUND = {"clients-per-round": 1}
LABELS = {"schedule-rounds": "schedule-rounds, by default the first num-server-rounds,"}


def settle(given: Mapping[str, object], fleet: Mapping[str, object] | None = None) -> Settings:
    """Return the settings for a new run, which a fleet gives defaults, or for carrying one on."""
    place = Settings.read({key: given[key] for key in NOT_STORED if key in given})
    if place.resume and not place.output_dir:
        place = place.model_copy(update={"output_dir": _latest_run()})
    given = {**given, "output-dir": place.output_dir}
    folder = RunFolder(place.output_dir)
    if not place.output_dir or folder.is_empty():
        return new_settings(_with_defaults(given, fleet))
    if not place.resume:
        raise FadeError(
            f"output-dir: {folder.path} is not empty, and is never overwritten. "
            "Choose another folder, or carry on its run with --resume."
        )
    folder.read_summary()
    files = folder.config, folder.metrics, folder.model, folder.checkpoint
    if not any(map(Path.exists, files)):  # Killed between its first two files.
        return new_settings(_with_defaults(given, fleet))
    return _continued(folder, given)


def new_settings(given: Mapping[str, object]) -> Settings:
    """Return the settings of a new run.

    Folders under `by-folder`, or a table's client column, say how many clients there are.
    """
    given = with_parent(given)
    dataset, split = (values.plain_name(given.get(key)) for key in ("dataset", "split"))
    is_open = (dataset == "table" or ":" in dataset) and "split" not in given
    if (given.get("data-dir") or ":" in dataset) and (is_open or split in GIVEN_SPLITS):
        given = _with_counted_clients(given)
    return Settings.read(given).resolved()


def _with_counted_clients(given: Mapping[str, object]) -> Mapping[str, object]:
    from fade_flower.app.data import tree
    from fade_flower.app.data.readers import reader_for

    settings = Settings.read({k: given[k] for k in given.keys() & CLIENTS_PLACE} | ONE_A_ROUND)
    path, task, split = Path(settings.data_dir), task_in(given), settings.split
    if settings.loads_dataset:
        from fade_flower.app.data.loaded import scan_of

        items = scan_of(
            settings.model_copy(
                update={
                    "modality": modality_of(given),
                    "text_column": str(given.get("text-column", "")).strip(),
                }
            )
        ).items
        found = len({item.client for item in items if item.role == "train"} - {""})
        if not found:
            return given
        path, split, what = Path(settings.dataset), "by-column", "clients"
    elif settings.dataset == "table":
        columns = (table := reader_for(modality_of(given)).table).columns_in(given)
        if "split" not in given and not table.client_column(path, columns):
            return given
        items = table(path, columns, by_client=True, unlabelled=not task.reads_labels).items
        found, split = len({item.client for item in items if item.role == "train"}), "by-column"
        what = "clients in its client column"
    else:
        found, what = len(tree.client_folders(path)), "clients' folders with images"
    if not found or ("num-clients" in given and settings.num_clients != found):
        raise FadeError(
            f"num-clients: {path} has {found} {what}, not {settings.num_clients}. "
            f"With split = {split!r}, leave the setting out."
            + " Or choose another split, such as 'iid'."
            * ("split" not in given)
        )
    return _with_defaults({"split": split, **given, "num-clients": found}, {})


def _with_defaults(
    given: Mapping[str, object], defaults: Mapping[str, object] | None
) -> Mapping[str, object]:
    """Add the defaults for clients that were counted, who may be too few for the usual cohort."""
    if defaults is None:
        return given
    count = {"num-clients": {**defaults, **given}["num-clients"], "clients-per-round": 1}
    clients = Settings.read(count).num_clients
    # Devices that bring their own images all train, and so do those that join later.
    is_own = values.plain_name({**defaults, **given}.get("dataset")) in OWN_DATASETS
    if is_own and not given.get("data-dir") and "clients-per-round" not in given:
        return {**defaults, "clients-per-round": clients, "growing-cohort": True, **given}
    return {
        **defaults,
        "clients-per-round": min(clients, int(DEFAULTS["clients-per-round"])),
        **given,
    }


def _continued(folder: RunFolder, given: Mapping[str, object]) -> Settings:
    stored = folder.read_settings()
    settings = Settings.read({**stored.written(), **given})
    lasting = {
        "schedule_rounds": settings.schedule_rounds or stored.schedule_rounds,
        "withdrawn": values.client_numbers(f"{stored.withdrawn}, {settings.withdrawn}"),
    }
    settings = settings.model_copy(update=lasting).resolved()
    before, after = stored.written(), settings.written()
    free = FREE_ON_RESUME | without_effect(settings)
    clashes = [
        f"  {LABELS.get(key, key)} is {before[key]!r} in the run, not {after[key]!r}"
        for key in before
        if before[key] != after[key] and key not in free
    ]
    if (done := folder.rounds_done()) > settings.num_server_rounds:
        clashes.append(f"  num-server-rounds is {settings.num_server_rounds}, but {done} are done")
    elif done == settings.num_server_rounds and not _can_end_at(done, stored):
        clashes.append(
            f"  num-server-rounds must be over {done}: BatchNorm is measured in the last round"
        )
    if clashes:
        advice = "Leave these out to resume, or choose a new folder."
        raise FadeError(
            "\n".join([f"The settings contradict the run in {folder.path}:", *clashes, advice])
        )
    return settings


def without_effect(settings: Settings) -> set[str]:
    """Return the settings that two runs on a published dataset may differ in, and be the same."""
    return set() if settings.has_own_images else {"hold-out"}


def _can_end_at(server_round: int, stored: Settings) -> bool:
    return stored.norm_sharing == "mean" or stored.validates(server_round)


def _latest_run() -> str:
    # A run that has lost its summary is still the latest, and no other is to go on in its place.
    files = [*RUNS.glob("*/summary.json"), *RUNS.glob("*/checkpoint.safetensors")]
    if not files:
        raise FadeError(
            f"resume: there is no run under {RUNS.resolve()}. Name its folder with --out."
        )
    return values.path(max(files, key=lambda path: path.stat().st_mtime_ns).parent)


def resume_command(folder: Path, fleet: Path | None = None) -> str:
    flags = ["--fleet", str(fleet)] if fleet else []
    return shlex.join(["fade", "run", *flags, "--resume", "--out", str(folder)])
