"""pfl-research (Granqvist et al., 2024). With `bfloat16` as an argument, in its mixed precision."""

import os
import sys
from functools import partial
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

from rivals.work import SETTINGS, adversarial_loss, end_round, new_model, shard


class Robust(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = new_model()

    def loss(self, pixels: Tensor, labels: Tensor) -> Tensor:
        return adversarial_loss(self.model, pixels, labels.long())

    def metrics(self, pixels: Tensor, labels: Tensor) -> dict[str, Any]:
        return {"samples": Weighted(len(labels), 1)}


class RoundEnds(TrainingProcessCallback):  # type: ignore[misc]
    def after_central_iteration(self, *given: Any, **named: Any) -> tuple[bool, Any]:
        if os.environ.get("RANK", "0") == "0":
            end_round()
        return False, Metrics()


if __name__ == "__main__":
    robust = Robust()
    local_sgd = partial(
        torch.optim.SGD, momentum=SETTINGS.momentum, weight_decay=SETTINGS.weight_decay
    )
    model = PyTorchModel(
        robust,
        local_sgd,
        central_optimizer=torch.optim.SGD(robust.parameters(), lr=1),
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
        ),
        NNEvalHyperParams(local_batch_size=SETTINGS.batch_size),
        callbacks=[RoundEnds()],
    )
