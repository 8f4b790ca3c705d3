"""The ServerApp: settings, then a strategy, then rounds."""

# As shipped, this code has the digest d07fec2823d02b043714. Runs record any other as your own.

from functools import partial

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fade_flower.energy.accountant import Accountant
from fade_flower.experiment import Experiment
from fade_flower.report.model_card import write_model_card
from fade_flower.runs.recording import recording
from fade_flower.server import rounds
from fade_flower.server.admission import agree_on_images, budgets_of_devices, check_node
from fade_flower.server.roster import Roster
from fade_flower.server.serving import plain_output, poll_often, settings_of
from fade_flower.strategies.choice import prepared

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    with plain_output():
        settings = settings_of(grid, context)
        poll_often(grid)
        roster = Roster(grid, settings)
        experiment = Experiment(
            settings, partial(agree_on_images, roster), partial(budgets_of_devices, roster)
        )
        roster.admit_only(partial(check_node, experiment))
        strategy = prepared(experiment)
        roster.hook = Accountant(experiment, roster)
        with recording(experiment) as folder:
            strategy.connect(roster, folder)
            rounds.train(strategy, strategy.evaluator(experiment, roster, folder), folder)
        write_model_card(folder)
        if settings.report:
            from fade_flower.report.run import write_run_report  # Nothing else needs Matplotlib.

            write_run_report(folder)
