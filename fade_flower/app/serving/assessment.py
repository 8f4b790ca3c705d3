"""`fade evaluate --fleet`: a ServerApp that trains nothing, and has the devices test a model."""

import json
import os
from functools import partial
from pathlib import Path

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from pydantic import BaseModel

from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.runs.assessment import BaseAssessment, Request
from fade_flower.app.runs.kept_rounds import folder_at
from fade_flower.app.runs.trained import read_spec
from fade_flower.app.serving.admission import check_node
from fade_flower.app.serving.runtime import plain_output
from fade_flower.app.serving.software import CheckingRoster
from fade_flower.core.evaluation.accuracy import Scores
from fade_flower.core.evaluation.attackers import AttackChoice
from fade_flower.core.files import write_whole
from fade_flower.federation.personal import protocol
from fade_flower.federation.server.evaluator import Evaluator
from fade_flower.federation.settings import Settings
from fade_flower.federation.wire.arrays import encode

ORDER_VARIABLE = "FADE_EVALUATION"

app = ServerApp()


class Order(BaseModel):
    """Carries the command's request to the ServerApp, as JSON in the environment."""

    request: Request
    report: Path
    """Where the result goes."""


class FleetAssessment(BaseAssessment):
    def __init__(self, roster: CheckingRoster, request: Request) -> None:
        settings, folder = roster.settings, folder_at(roster.settings.output_dir, request.round)
        super().__init__(folder, settings)
        experiment = RunExperiment(settings, ask_devices=partial(read_spec, folder))
        roster.gather()
        roster.require_software(experiment, request.attack)
        roster.admit_only(partial(check_node, experiment))
        tensors = folder.read_tensors(folder.checkpoint) if settings.is_personal else None
        self.arrays = ArrayRecord(encode(tensors or folder.read_model()))
        self.evaluator = Evaluator(experiment, roster, folder)
        self.depends_on = self.evaluator.dependence(self.arrays)
        self.protocol = protocol(settings) if settings.is_personal else {"comparable": True}

    def scores(self, attack: AttackChoice, samples: int) -> Scores:
        return self.evaluator.requests.ask_clients(
            self.arrays, "test", samples, attack, by_class=True
        )


@app.main()
def main(grid: Grid, context: Context) -> None:
    with plain_output():
        order = Order.model_validate_json(os.environ[ORDER_VARIABLE])
        roster = CheckingRoster(grid, Settings.read(grid.run.override_config), trains=False)
        report = FleetAssessment(roster, order.request).report(order.request) | {
            "tested_on": "devices"
        }
        write_whole(order.report, json.dumps(report).encode())
