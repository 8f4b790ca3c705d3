"""A Flower app as its tutorial has it: a node for each client, FedAvg, whole models.

As a program, it runs under `flwr run` with the given number of actors.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from rivals.work import SAMPLES, SETTINGS, end_round, new_model, train_client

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
    train_client(model, int(context.node_config["partition-id"]))
    metrics = MetricRecord({"num-examples": SAMPLES})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


def after_round(server_round: int, arrays: ArrayRecord) -> None:
    if server_round:
        end_round()


@server.main()
def main(grid: Grid, context: Context) -> None:
    strategy = FedAvg(
        fraction_train=1e-9,
        min_train_nodes=SETTINGS.clients_per_round,
        min_available_nodes=SETTINGS.num_clients,
        fraction_evaluate=0,
    )
    start = ArrayRecord(new_model().state_dict())
    strategy.start(grid, start, SETTINGS.num_server_rounds, evaluate_fn=after_round)


def launch(actors: int) -> None:
    # Imported here, so that the rival's own processes do not pay for them.
    from fade_flower.launch.display import Display
    from fade_flower.launch.runtimes import private_environment
    from fade_flower.launch.superlink import SuperLink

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
    sys.exit(link.serve(Display(), beside=[run]))


if __name__ == "__main__":
    launch(int(sys.argv[1]))
