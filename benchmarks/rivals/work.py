"""What all rivals share: our model and shards, and PGD training as a textbook has it."""

import os
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fade_flower.data.federated import FederatedData, load_data
from fade_flower.hardware import pick_device
from fade_flower.models.architecture import Architecture
from fade_flower.settings import Settings
from fade_flower.settings.sources import read_config

FOLDER = Path(os.environ["WORK_FOLDER"])
SETTINGS = Settings.read(read_config(FOLDER / "work.toml"))
SAMPLES = SETTINGS.local_steps.most * SETTINGS.batch_size


def device() -> torch.device:
    torch.backends.cudnn.benchmark = True
    return pick_device(SETTINGS.device)


@cache
def data() -> FederatedData:
    return load_data(SETTINGS)


def new_model() -> nn.Sequential:
    return Architecture(SETTINGS.model, data().spec, SETTINGS.norm).build().to(device())


@cache
def shard(client: int) -> tuple[Tensor, Tensor]:
    images = data().shard(client)[:SAMPLES]
    return images.inputs(device()), torch.tensor(images.labels, device=device())


def end_round() -> None:
    if device().type == "cuda":
        torch.cuda.synchronize()
    with (FOLDER / "run" / "metrics.jsonl").open("a") as file:
        file.write("{}\n")


def adversarial_loss(
    model: nn.Module, pixels: Tensor, labels: Tensor, radius: float = SETTINGS.radius
) -> Tensor:
    steps = SETTINGS.attack_steps
    model.eval()
    point = (pixels + torch.empty_like(pixels).uniform_(-radius, radius)).clamp(0, 1)
    for _ in range(steps):
        point.requires_grad_()
        [gradient] = torch.autograd.grad(F.cross_entropy(model(point), labels), point)
        point = point.detach() + 2.5 * radius / steps * gradient.sign()
        point = point.clamp(pixels - radius, pixels + radius).clamp(0, 1)
    model.train()
    return F.cross_entropy(model(point), labels)


def train_client(model: nn.Module, client: int) -> None:
    optimiser = torch.optim.SGD(
        model.parameters(),
        lr=SETTINGS.learning_rate,
        momentum=SETTINGS.momentum,
        weight_decay=SETTINGS.weight_decay,
    )
    pixels, labels = shard(client)
    for rows in torch.split(torch.randperm(SAMPLES), SETTINGS.batch_size):
        optimiser.zero_grad()
        torch.autograd.backward(adversarial_loss(model, pixels[rows], labels[rows]))
        optimiser.step()
