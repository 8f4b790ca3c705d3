"""A user's own model and Dataset, for the tests of the library."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

SHAPE = (3, 12, 12)


class Net(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 8, 3, padding=1), norm(8)
        self.inner, self.last = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3)
        self.fc = nn.Linear(8 * 5 * 5, 4)

    def forward(self, x):
        x = F.relu(self.norm(self.first(x)))
        x = x + torch.tanh(self.inner(x))
        return self.fc(F.avg_pool2d(torch.tanh(self.last(x)), 2).view(-1, 200))


def images(count=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.rand(count, *SHAPE, generator=generator)
    return TensorDataset(pixels, torch.randint(4, (count,), generator=generator))


def example():
    return torch.rand(1, *SHAPE)


def state_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def changed(before, after):
    """The modules in which a weight differs."""
    weights = (name for name in before if name.endswith("weight"))
    return {name.partition(".")[0] for name in weights if not before[name].equal(after[name])}


def descend(model, pixels, labels, *, steps, rate, clip=0):
    """Steps of torch's own SGD on the whole of the data."""
    optimiser = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=1e-4)
    losses = []
    for _ in range(steps):
        optimiser.zero_grad()
        (loss := F.cross_entropy(model.train()(pixels), labels)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)
        optimiser.step()
        losses.append(loss.item())
    return sum(losses) / steps
