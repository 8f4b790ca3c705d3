"""A run's accuracy on all its test images under Foolbox's PGD-20, which shares no code with ours.

python experiments/pretrained/with_foolbox.py RUN_DIR
"""

import sys

import torch
from foolbox.attacks.projected_gradient_descent import LinfProjectedGradientDescentAttack
from foolbox.models.pytorch import PyTorchModel

from fade_flower import load_model
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.data.images import as_tensor

STEPS, BATCH, CPU = 20, 64, torch.device("cpu")


def main(run_dir: str) -> None:
    folder = RunFolder(run_dir)
    settings, step_size = folder.read_settings(), folder.read_summary()["attack_step_size"]
    if (data := RunExperiment(settings).data) is None:
        sys.exit("This run's test images are on its devices.")
    model = PyTorchModel(load_model(run_dir).requires_grad_(False), (0, 1), device="cpu")
    attack = LinfProjectedGradientDescentAttack(abs_stepsize=step_size, steps=STEPS)
    pixels, labels = as_tensor(data.test.compact(CPU), CPU), torch.from_numpy(data.test.labels)
    torch.manual_seed(0)
    clean = robust = 0
    for images, truth in zip(torch.split(pixels, BATCH), torch.split(labels, BATCH), strict=True):
        clean += int((is_right := model(images).argmax(1) == truth).sum())
        *_, is_fooled = attack(model, images[is_right], truth[is_right], epsilons=settings.radius)
        robust += int((~is_fooled).sum())
    print(f"{len(labels)} images: {clean} right, and {robust} of them under attack")


if __name__ == "__main__":
    main(sys.argv[1])
