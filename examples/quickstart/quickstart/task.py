import torch.nn.functional as F
from flwr.app import Context
from torch import Tensor, nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose, Grayscale, ToTensor


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.conv2, self.norm2 = nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32)
        self.fc1, self.fc2 = nn.Linear(32 * 7 * 7, 64), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.norm1(self.conv1(x))), 2)
        x = F.max_pool2d(F.relu(self.norm2(self.conv2(x))), 2)
        logits: Tensor = self.fc2(F.relu(self.fc1(x.view(-1, 32 * 7 * 7))))
        return logits


def load_images(context: Context, part: str) -> ImageFolder:
    folder = f"{context.run_config['folder']}/images/{part}"
    return ImageFolder(folder, Compose([Grayscale(), ToTensor()]))


def load_data(context: Context) -> ImageFolder:
    return load_images(context, f"client-{context.node_config['partition-id']}/train")
