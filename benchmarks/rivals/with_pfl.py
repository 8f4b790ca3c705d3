"""pfl-research (Granqvist et al., 2024). With `bfloat16` as an argument, in its mixed precision."""

import os
import sys
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn

from rivals.work import SETTINGS, Server, adversarial_loss, end_round, local_sgd, new_model, shard


class Robust(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model, self.server_round = new_model(), 1

    def loss(self, pixels: Tensor, labels: Tensor, offsets: Tensor) -> Tensor:
        return adversarial_loss(self.model, self.server_round, pixels, labels.long(), offsets)

    def metrics(self, pixels: Tensor, *_: Tensor) -> dict[str, Any]:
        return {"samples": Weighted(len(pixels), 1)}


class RoundEnds(TrainingProcessCallback):  # type: ignore[misc]
    def after_central_iteration(self, *given: Any, **named: Any) -> tuple[bool, Any]:
        if os.environ.get("RANK", "0") == "0":
            end_round(robust.model, robust.server_round)
        robust.server_round += 1
        return False, Metrics()


if __name__ == "__main__":
    torch.manual_seed(SETTINGS.seed)
    server = Server(robust := Robust())
    model = PyTorchModel(
        robust,
        local_sgd,
        server.optimiser,
        amp_dtype=torch.bfloat16 if "bfloat16" in sys.argv else None,
    )
    sampler = get_user_sampler("random", list(range(SETTINGS.num_clients)))
    clients = FederatedDataset(lambda client: Dataset(shard(client)), sampler)
    rounds = SETTINGS.num_server_rounds
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, rounds, SETTINGS.clients_per_round, val_cohort_size=None),
        SimulatedBackend(clients, val_data=None),
        model,
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=SETTINGS.learning_rate,
            local_batch_size=SETTINGS.batch_size,
            local_max_grad_norm=SETTINGS.gradient_clip or None,
        ),
        NNEvalHyperParams(local_batch_size=SETTINGS.batch_size),
        callbacks=[RoundEnds()],
    )
