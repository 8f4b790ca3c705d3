"""All that a ServerApp would refuse at its start, found before Flower is started."""

from fade_flower.code_digests import forget_edited
from fade_flower.experiment import Experiment
from fade_flower.launch.app_folder import check_imports, current_app
from fade_flower.runs.board import require_tensorboard
from fade_flower.runs.folder import RunFolder
from fade_flower.runs.provenance import Code, check_same_code, code_of
from fade_flower.settings import Settings
from fade_flower.strategies.choice import prepared


def checked(settings: Settings) -> Experiment:
    forget_edited()
    check_imports(current_app())
    prepared(experiment := Experiment(settings))
    if settings.tensorboard:
        require_tensorboard()
    return experiment


def current_code(settings: Settings) -> Code:
    """The own code that a run would be made with, if it began now."""
    forget_edited()
    check_imports(current_app())
    return code_of(settings, current_app())


def check_code(folder: RunFolder, settings: Settings) -> None:
    check_same_code(folder, settings, current_code(settings))
