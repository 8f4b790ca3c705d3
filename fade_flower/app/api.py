"""`fade_flower.run`, which `fade run` calls: check, make the run folder, and start a runtime."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from os import PathLike, fspath
from pathlib import Path

from fade_flower.app.code_digests import start_afresh
from fade_flower.app.garbage import few_full_collections
from fade_flower.app.launch.app_folder import Config, current_app, merged
from fade_flower.app.launch.display import Display, displayed
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.resuming import resume_command, settle
from fade_flower.errors import FadeError, unknown_choice
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.clashes import check_nodes
from fade_flower.federation.settings.own_names import in_main
from fade_flower.fleet.folders import ServerFolder

RUNTIMES = ("auto", "ray", "local")
MAX_NODES = 1024


def run(
    *configs: Config,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    nodes: int | None = None,
    runtime: str = "auto",
    fleet: str | PathLike[str] | None = None,
    **settings: object,
) -> Path:
    """Train, as `fade run` does, and return the run folder. Raises FadeError.

    A config is a TOML file, the name of one in `strategies/`, or a mapping. Later ones win, and
    keyword settings such as `num_server_rounds=5` win over all. The others are
    [the command's flags](commands.md#fade-run). `out` is the run folder, `resume` carries its run
    on, `nodes` counts the simulated nodes, and `fleet` is a server's folder. `runtime` is "local",
    "ray" or "auto", which takes Ray only for more than one node.

    A setting that names code also takes the function or the class itself, as in `model=build`.
    Code that is defined in the script or the notebook itself always runs locally.
    """
    server = checked_place(nodes, runtime, fleet)
    start_afresh()
    given = merged(*configs, settings)
    if out is not None:
        given["output-dir"] = fspath(out)
    if resume:
        given["resume"] = True
    chosen = settle(given, server.defaults() if server else None)

    for key in in_main(chosen.written()):
        if server or runtime == "ray":
            raise FadeError(
                f"{key}: other processes cannot import __main__. Put its code in a file."
            )
        runtime = "local"
    if chosen.hidden_by and not server:
        check_nodes(chosen, nodes := nodes or chosen.clients_per_round)

    with displayed() as display:
        if chosen.resume and RunFolder(chosen.output_dir).is_empty():
            display.show(f"Nothing to resume in {chosen.output_dir}: starting a new run.")
        with few_full_collections():
            start = _runner(chosen, runtime, nodes, server, display)
            folder = _claimed(chosen, is_on_fleet=bool(server))
        try:
            start(chosen.model_copy(update={"output_dir": str(folder.path), "resume": True}))
        except KeyboardInterrupt:
            _note_ending(folder, status="interrupted")
            if not folder.is_empty():
                display.show(f"Stopped after round {folder.rounds_done()}. To carry on:")
                display.show(f"  {resume_command(folder.path, server.path if server else None)}")
            raise
        except FadeError as error:
            _note_ending(folder, status="failed", error=str(error))
            raise
        finally:
            if not chosen.output_dir and folder.is_empty():  # No device ever answered.
                shutil.rmtree(folder.path)
    return folder.path


def checked_place(
    nodes: int | None, runtime: str, fleet: str | PathLike[str] | None
) -> ServerFolder | None:
    if runtime not in RUNTIMES:
        raise FadeError(f"runtime: {unknown_choice(runtime, RUNTIMES)}.")
    if nodes is not None and not 1 <= nodes <= MAX_NODES:
        raise FadeError(f"nodes: choose from 1 to {MAX_NODES}, not {nodes}.")
    if fleet is not None and (nodes is not None or runtime == "local"):
        raise FadeError("fleet: real devices train, so nodes and runtime have no meaning.")
    return None if fleet is None else ServerFolder.find(Path(fleet))


def _runner(
    settings: Settings,
    runtime: str,
    nodes: int | None,
    server: ServerFolder | None,
    display: Display,
) -> Callable[[Settings], None]:
    # Imported late, so that a misspelt setting is refused without waiting for torch.
    if server:
        from fade_flower.app.launch.fleet_server import check_server, run_on_fleet
        from fade_flower.app.launch.signing import check_signed

        if settings.is_encrypted:
            server.check_key_holder()
        check_server(server)
        check_signed(server, settings)
        return partial(run_on_fleet, server=server, display=display)
    from fade_flower.app.launch.runtimes import needs_ray, run_here, run_on_ray

    if runtime == "local" or (runtime == "auto" and not needs_ray(settings, nodes)):
        return partial(run_here, nodes=nodes)
    return partial(run_on_ray, nodes=nodes, display=display)


def _claimed(settings: Settings, *, is_on_fleet: bool) -> RunFolder:
    """Create the run folder and store the settings in it, so that `--resume` needs no others.

    On a fleet, some settings cannot be checked yet, and then they are not stored here.
    """
    from fade_flower.app.launch.checking import check_code, checked
    from fade_flower.app.runs.completeness import check_complete
    from fade_flower.app.runs.recording import recording
    from fade_flower.app.serving.admission import asks_for_budgets

    if is_on_fleet and (settings.data_is_on_devices or asks_for_budgets(settings)):
        check_complete(folder := RunFolder.named_in(settings), settings)
        if folder.rounds_done():
            check_code(folder, settings)
        return folder
    with recording(checked(settings), current_app()) as folder:
        return folder


def _note_ending(folder: RunFolder, **ending: str) -> None:
    """Note how the run ended, for a ServerApp that died before it could.

    Nothing is noted if another run has the folder by now.
    """
    with suppress(FadeError), folder.held():
        if folder.read_summary()["status"] == "running":
            folder.note_ending(rounds=folder.rounds_done(), **ending)
