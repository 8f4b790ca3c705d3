"""All that a ServerApp would refuse at its start, found before Flower is started."""

from fade_flower.app.code_digests import forget_edited
from fade_flower.app.launch.app_files import check_imports
from fade_flower.app.launch.app_folder import current_app
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.loggers import loggers_of
from fade_flower.app.runs.provenance import Code, check_same_code, code_of
from fade_flower.app.serving.preparing import prepared
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.settings import Settings


def checked(settings: Settings) -> Experiment:
    forget_edited()
    check_imports(current_app())
    prepared(experiment := RunExperiment(settings))
    loggers_of(settings)
    return experiment


def current_code(settings: Settings) -> Code:
    """Return the own code that a run would be made with, if it began now."""
    forget_edited()
    check_imports(current_app())
    return code_of(settings, current_app())


def check_code(folder: RunFolder, settings: Settings) -> None:
    check_same_code(folder, settings, current_code(settings))
