"""The loggers for TensorBoard, Weights & Biases and MLflow. A resumed run carries its own on."""

import os
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path

from fade_flower.core.files import write_whole
from fade_flower.core.logger import Logger

PROJECT = "fade-flower"


class TensorBoard(Logger):
    def start(self, folder: Path, settings: Mapping[str, object], rounds_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # What an earlier attempt logged beyond its last checkpoint is hidden.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=rounds_done + 1)

    def log(self, figures: Mapping[str, float], server_round: int) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, server_round)
        self._writer.flush()

    def finish(self, has_succeeded: bool) -> None:
        self._writer.close()


class WeightsAndBiases(Logger):
    def start(self, folder: Path, settings: Mapping[str, object], rounds_done: int) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=os.environ.get("WANDB_NAME", _title(folder)),
            id=_lasting_id(folder / "wandb-id", lambda: uuid.uuid4().hex),
            resume="allow",
            dir=folder,
            config=dict(settings),
            reinit="create_new",
            # The log may quote a user's examples, so it stays here.
            settings=wandb.Settings(console="off", quiet=True),
        )
        # Its own step could not take the test as a second line of the last round.
        self._run.define_metric("*", step_metric="round")

    def log(self, figures: Mapping[str, float], server_round: int) -> None:
        self._run.log({**figures, "round": server_round})

    def finish(self, has_succeeded: bool) -> None:
        self._run.finish(exit_code=int(not has_succeeded))


class MlFlow(Logger):
    def start(self, folder: Path, settings: Mapping[str, object], rounds_done: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()

        def create() -> str:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
            run = str(client.create_run(experiment, run_name=_title(folder)).info.run_id)
            client.log_batch(run, params=[Param(key, str(v)) for key, v in settings.items()])
            return run

        self._run = _lasting_id(folder / "mlflow-id", create)
        client.update_run(self._run, "RUNNING")

    def log(self, figures: Mapping[str, float], server_round: int) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [Metric(name, value, now, server_round) for name, value in figures.items()]
        self._client.log_batch(self._run, metrics)

    def finish(self, has_succeeded: bool) -> None:
        self._client.set_terminated(self._run, "FINISHED" if has_succeeded else "FAILED")


def _title(folder: Path) -> str:
    """Return the run's name for a dashboard.

    A comparison's runs are all called `seed-N`, in a folder for their row.
    """
    return f"{folder.parent.name}/{folder.name}" if folder.name.startswith("seed-") else folder.name


def _lasting_id(file: Path, create: Callable[[], str]) -> str:
    if not file.exists():
        write_whole(file, create().encode())
    return file.read_text("ascii").strip()
