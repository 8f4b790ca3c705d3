"""A sequential PyTorch loop that trains a model to its end, and saves it.

It has the schedules, label shares and server momentum of our run. It neither validates nor resumes.
"""

import copy
import random

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from fade_flower.training.additions import LabelShares
from fade_flower.training.recipe import learning_rate, radius_share
from rivals.work import FOLDER, SETTINGS, adversarial_loss, data, device, end_round, new_model


def train_client(model: nn.Module, client: int, server_round: int) -> None:
    images, rate = data().shard(client), learning_rate(SETTINGS, server_round)
    pixels, labels = images.inputs(device()), torch.tensor(images.labels).to(device())
    shares = LabelShares(images.labels, len(data().spec.classes), SETTINGS.logit_adjustment)
    adjusted = nn.Sequential(model, shares.to(device()))
    optimiser = torch.optim.SGD(
        model.parameters(), lr=rate, momentum=SETTINGS.momentum, weight_decay=SETTINGS.weight_decay
    )
    radius = radius_share(SETTINGS, server_round) * SETTINGS.radius
    batches = torch.split(torch.randperm(len(labels)), SETTINGS.batch_size)
    for rows in batches[: SETTINGS.local_steps.most]:
        optimiser.zero_grad()
        torch.autograd.backward(adversarial_loss(adjusted, pixels[rows], labels[rows], radius))
        optimiser.step()


if __name__ == "__main__":
    random.seed(SETTINGS.seed)
    torch.manual_seed(SETTINGS.seed)
    model = new_model()
    velocity = {name: torch.zeros_like(weights) for name, weights in model.named_parameters()}
    for server_round in range(1, SETTINGS.num_server_rounds + 1):
        start = copy.deepcopy(model.state_dict())
        mean: dict[str, Tensor] = {}
        for client in random.sample(range(SETTINGS.num_clients), SETTINGS.clients_per_round):
            model.load_state_dict(start)
            train_client(model, client, server_round)
            for name, tensor in model.state_dict().items():
                mean[name] = mean.get(name, 0) + tensor / SETTINGS.clients_per_round
        for name, each in velocity.items():
            mean[name] = start[name] + each.mul_(SETTINGS.server_momentum).add_(
                mean[name] - start[name]
            )
        model.load_state_dict(mean)
        save_file(model.state_dict(), FOLDER / "run" / "model.safetensors")
        end_round()
