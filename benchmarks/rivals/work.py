"""What all rivals share: our model, shards and schedules, and PGD training as a textbook has it."""

import os
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from fade_flower.app.data.loading import load_data
from fade_flower.core.hardware import pick_device
from fade_flower.core.models.architecture import Architecture
from fade_flower.core.options.sources import read_config
from fade_flower.core.training.optimisers import size_of
from fade_flower.core.training.recipe import learning_rate, rate_share, recipe
from fade_flower.core.updates.server_optimisers import SECOND_BETA
from fade_flower.federation.data.federated import FederatedData
from fade_flower.federation.settings import Settings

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
def _examples(client: int) -> tuple[Tensor, Tensor]:
    images = data().shard(client)
    return images.inputs(device()), torch.tensor(images.labels, device=device())


def shard(client: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return a round's images and labels, and for each what the client adds to its logits."""
    pixels, labels = _examples(client)
    counts = labels.bincount(minlength=len(data().spec.classes)) + 1
    offsets = SETTINGS.logit_adjustment * (counts / counts.sum()).log()
    rows = torch.randperm(len(labels))[:SAMPLES]
    return pixels[rows], labels[rows], offsets.repeat(len(rows), 1)


def end_round(model: nn.Module | None = None, server_round: int = 0) -> None:
    if model and server_round == SETTINGS.num_server_rounds:
        save_file(model.state_dict(), FOLDER / "run" / "model.safetensors")
    if device().type == "cuda":
        torch.cuda.synchronize()
    with (FOLDER / "run" / "metrics.jsonl").open("a") as file:
        file.write("{}\n")


def adversarial_loss(
    model: nn.Module, server_round: int, pixels: Tensor, labels: Tensor, offsets: Tensor
) -> Tensor:
    attack = recipe(SETTINGS, server_round).attack
    radius = attack.radius
    model.eval()
    point = (pixels + torch.empty_like(pixels).uniform_(-radius, radius)).clamp(0, 1)
    for _ in range(attack.steps):
        point.requires_grad_()
        [gradient] = torch.autograd.grad(F.cross_entropy(model(point) + offsets, labels), point)
        point = point.detach() + attack.step_size * gradient.sign()
        point = point.clamp(pixels - radius, pixels + radius).clamp(0, 1)
    model.train()
    return F.cross_entropy(model(point) + offsets, labels)


local_sgd = partial(torch.optim.SGD, momentum=SETTINGS.momentum, weight_decay=SETTINGS.weight_decay)


def train_client(model: nn.Module, client: int, server_round: int) -> None:
    optimiser = local_sgd(model.parameters(), lr=learning_rate(SETTINGS, server_round))
    for batch in zip(*(torch.split(t, SETTINGS.batch_size) for t in shard(client)), strict=True):
        optimiser.zero_grad()
        torch.autograd.backward(adversarial_loss(model, server_round, *batch))
        if SETTINGS.gradient_clip:
            nn.utils.clip_grad_norm_(model.parameters(), SETTINGS.gradient_clip)
        optimiser.step()


class Server:
    """The model, and torch's own optimiser for the server's step."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.server_round = model, 0
        groups = [{"params": [weights]} for weights in model.parameters()]
        rate, momentum = SETTINGS.server_learning_rate, SETTINGS.server_momentum
        self.optimiser: torch.optim.Optimizer = torch.optim.SGD(groups, rate, momentum)
        if SETTINGS.sharing.has_adaptive_server:
            self.optimiser = torch.optim.Adam(groups, rate, (momentum, SECOND_BETA))
            self.optimiser.register_step_pre_hook(self._set_rates)

    def _set_rates(self, *_: object) -> None:
        self.server_round += 1
        rate = SETTINGS.server_learning_rate * rate_share(SETTINGS, self.server_round)
        is_relative = SETTINGS.server_optimizer == "relative-adam"
        for group in self.optimiser.param_groups:
            group["lr"] = rate * size_of(group["params"][0]).item() if is_relative else rate

    def step(self, mean: dict[str, Tensor]) -> None:
        for name, weights in self.model.named_parameters():
            weights.grad = weights.detach() - mean.pop(name).to(weights)
        self.optimiser.step()
        self.model.load_state_dict(mean, strict=False)
