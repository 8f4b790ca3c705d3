"""A Flower app as its tutorial has it: a node for each client, FedAvg, whole models.

As a program, it runs under `flwr run` with the given number of actors.
"""

import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from rivals.work import FOLDER, SAMPLES, SETTINGS, Server, end_round, new_model, train_client

PYPROJECT = """
project = { name = "stock", version = "1.0.0" }
[tool.flwr.app]
publisher = "fade"
components.serverapp = "rivals.stock_flower:server"
components.clientapp = "rivals.stock_flower:client"
"""

server = ServerApp()
client = ClientApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    model = new_model()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    server_round = message.content.config_records["config"]["server-round"]
    train_client(model, int(context.node_config["partition-id"]), cast(int, server_round))
    metrics = MetricRecord({"num-examples": SAMPLES})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


class WithServerStep(FedAvg):
    """Flower's own FedAdam has no schedule, and would step BatchNorm's statistics too."""

    own: Server

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord | None]:
        mean, metrics = super().aggregate_train(server_round, replies)
        assert mean
        self.own.step(dict(mean.to_torch_state_dict()))
        end_round(self.own.model, server_round)
        return ArrayRecord(self.own.model.state_dict()), metrics


@server.main()
def main(grid: Grid, context: Context) -> None:
    strategy = WithServerStep(
        fraction_train=1e-9,
        min_train_nodes=SETTINGS.clients_per_round,
        min_available_nodes=SETTINGS.num_clients,
        fraction_evaluate=0,
    )
    strategy.own = Server(new_model())
    strategy.start(grid, ArrayRecord(strategy.own.model.state_dict()), SETTINGS.num_server_rounds)


def launch(actors: int) -> None:
    # Imported here, so that the rival's own processes do not pay for them.
    from fade_flower.app.launch.display import Display
    from fade_flower.app.launch.runtimes import private_environment
    from fade_flower.app.launch.superlink import SuperLink

    workspace, cores = Path(tempfile.mkdtemp(prefix="fade-")), torch.get_num_threads()
    shutil.copytree(Path(__file__).parent, workspace / "app" / "rivals")
    (workspace / "app" / "pyproject.toml").write_text(PYPROJECT)
    resources = (
        f"num-supernodes={SETTINGS.num_clients} init-args-num-cpus={cores} "
        f"client-resources-num-cpus={max(1, cores // actors)} "
        f"client-resources-num-gpus={(SETTINGS.device == 'cuda') / actors}"
    )
    run = ["flwr", "run", str(workspace / "app"), "--stream", "--federation-config", resources]
    link = SuperLink(workspace, private_environment(workspace), ["--insecure", "--simulation"])
    ending = link.serve(Display(), beside=[run])
    sys.exit(0 if (FOLDER / "run" / "model.safetensors").exists() else ending)


if __name__ == "__main__":
    launch(int(sys.argv[1]))
