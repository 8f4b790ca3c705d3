"""The ServerApp of a run: settings, then a strategy, then rounds."""

from functools import partial
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fade_flower.app.report.model_card import write_model_card
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.runs.provenance import running_app
from fade_flower.app.runs.recording import recording
from fade_flower.app.serving import rounds
from fade_flower.app.serving.admission import agree_on_images, budgets_of_devices, check_node
from fade_flower.app.serving.preparing import prepared
from fade_flower.app.serving.runtime import plain_output, poll_often, settings_of
from fade_flower.app.serving.software import CheckingRoster
from fade_flower.methods.energy.accountant import Accountant


def shipped_server_app() -> ServerApp:
    """Return the ServerApp of an [app folder](running.md#editing-the-apps).

    It does what the settings say, and writes a run folder.
    """
    app, app_folder = ServerApp(), running_app()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        with plain_output():
            _run(grid, context, app_folder)

    return app


def _run(grid: Grid, context: Context, app_folder: Path | None) -> None:
    settings = settings_of(grid, context)
    poll_often(grid)
    roster = CheckingRoster(grid, settings)
    experiment = RunExperiment(
        settings, partial(agree_on_images, roster), partial(budgets_of_devices, roster)
    )
    roster.require_software(experiment)
    roster.admit_only(partial(check_node, experiment))
    strategy = prepared(experiment)
    roster.hook = Accountant(experiment, roster)
    with recording(experiment, app_folder) as folder:
        strategy.connect(roster, folder)
        rounds.train(strategy, strategy.evaluator(experiment, roster, folder), folder)
    write_model_card(folder)
    if settings.report:
        from fade_flower.app.report.run import write_run_report  # Nothing else needs Matplotlib.

        write_run_report(folder)
