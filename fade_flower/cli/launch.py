"""`fade run`: check everything, make the run folder, then hand over to a runtime."""

from contextlib import suppress
from os import PathLike, fspath
from pathlib import Path

from fade_flower.cli.app_folder import Config, merged
from fade_flower.cli.display import displayed
from fade_flower.errors import FadeError, unknown_choice
from fade_flower.runs.folder import RunFolder
from fade_flower.runs.resuming import resume_command, settle

RUNTIMES = ("ray", "local")
MAX_NODES = 1024


def run(
    *configs: Config,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    nodes: int | None = None,
    runtime: str = "ray",
    **settings: object,
) -> Path:
    """Train, as `fade run` does, and return the run folder. Raises FadeError.

    A config is a TOML file, the name of one in `strategies/`, or a mapping. Later ones win, and
    keyword settings such as `num_server_rounds=5` win over all.
    """
    if runtime not in RUNTIMES:
        raise FadeError(f"runtime: {unknown_choice(runtime, RUNTIMES)}.")
    if nodes is not None and not 1 <= nodes <= MAX_NODES:
        raise FadeError(f"nodes: choose from 1 to {MAX_NODES}, not {nodes}.")
    given = merged(*configs, settings)
    if out is not None:
        given["output-dir"] = fspath(out)
    if resume:
        given["resume"] = True
    chosen = settle(given)

    # Imported late, so that a misspelt setting is refused without waiting for torch.
    from fade_flower.cli.runtimes import run_here, run_on_ray
    from fade_flower.experiment import Experiment
    from fade_flower.runs.recording import recording
    from fade_flower.strategies import prepared

    with displayed() as display:
        if chosen.resume and RunFolder(chosen.output_dir).is_empty():
            display.show(f"Nothing to resume in {chosen.output_dir}: starting a new run.")
        # From here on the folder holds the settings, so `--resume` alone can carry on.
        experiment = Experiment(chosen)
        prepared(experiment)
        with recording(experiment) as folder:
            chosen = chosen.model_copy(update={"output_dir": str(folder.path), "resume": True})
        del experiment
        try:
            if runtime == "local":
                run_here(chosen, nodes)
            else:
                run_on_ray(chosen, nodes, display)
        except KeyboardInterrupt:
            _note_ending(folder, status="interrupted")
            display.show(f"Stopped after round {folder.rounds_done()}. To carry on:")
            display.show(f"  {resume_command(folder.path)}")
            raise
        except FadeError as error:
            _note_ending(folder, status="failed", error=str(error))
            raise
    return folder.path


def _note_ending(folder: RunFolder, **ending: str) -> None:
    """For a ServerApp that died before it could. Not if another run has the folder by now."""
    with suppress(FadeError), folder.held():
        if folder.read_summary()["status"] == "running":
            folder.update_summary(rounds=folder.rounds_done(), **ending)
