"""A sequential PyTorch loop. It neither validates nor resumes."""

import random

import torch
from torch import Tensor

from rivals.work import SETTINGS, Server, end_round, new_model, train_client

if __name__ == "__main__":
    random.seed(SETTINGS.seed)
    torch.manual_seed(SETTINGS.seed)
    server, model = Server(new_model()), new_model()
    for server_round in range(1, SETTINGS.num_server_rounds + 1):
        start = server.model.state_dict()
        mean: dict[str, Tensor] = {}
        for client in random.sample(range(SETTINGS.num_clients), SETTINGS.clients_per_round):
            model.load_state_dict(start)
            train_client(model, client, server_round)
            for name, tensor in model.state_dict().items():
                mean[name] = mean.get(name, 0) + tensor / SETTINGS.clients_per_round
        server.step(mean)
        end_round(server.model, server_round)
