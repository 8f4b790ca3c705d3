"""A sequential PyTorch loop."""

import copy
import random

from torch import Tensor

from rivals.work import SETTINGS, end_round, new_model, train_client

if __name__ == "__main__":
    model = new_model()
    for _ in range(SETTINGS.num_server_rounds):
        start = copy.deepcopy(model.state_dict())
        mean: dict[str, Tensor] = {}
        for client in random.sample(range(SETTINGS.num_clients), SETTINGS.clients_per_round):
            model.load_state_dict(start)
            train_client(model, client)
            for name, tensor in model.state_dict().items():
                mean[name] = mean.get(name, 0) + tensor / SETTINGS.clients_per_round
        model.load_state_dict(mean)
        end_round()
