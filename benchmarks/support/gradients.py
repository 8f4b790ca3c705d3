"""How far a module's gradients are from float64, in each form that a client computes them in."""

import copy
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.hardware import has_bfloat16
from fade_flower.core.models.architecture import assemble
from fade_flower.core.training.fast.compiling import Compiled
from fade_flower.core.training.fast.rewrites import Lowered, channels_last, folded
from fade_flower.federation.settings import Settings


def gradient(model: nn.Module, inputs: Tensor, labels: Tensor, *, of_weights: bool) -> Tensor:
    """Of the weights as in the update, or of the inputs as in the attack."""
    model.train(of_weights).requires_grad_(of_weights)
    inputs = inputs.detach().requires_grad_(not of_weights)
    loss = F.cross_entropy(model(inputs), labels, reduction="sum")
    parts = torch.autograd.grad(loss, list(model.parameters()) if of_weights else inputs)
    return torch.cat([part.flatten().double().cpu() for part in parts])


def errors_of(module: nn.Module, inputs: Tensor, labels: Tensor) -> dict[str, float]:
    """Relative to the gradient's length. The reference is the plain module, on the CPU."""
    device, exact = inputs.device, copy.deepcopy(module).cpu().double()
    forms = {"float32": folded(module)}
    if has_bfloat16(device):
        forms["bfloat16"] = Lowered(folded(module, torch.bfloat16))
    # A CPU would take minutes over inductor, and no run uses it there.
    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    forms["compiled"] = Compiled(forms.get("bfloat16", forms["float32"]), compiler)
    errors = {}
    for of_weights, models in ((False, forms), (True, {"weights": module})):
        true = gradient(exact, inputs.cpu().double(), labels.cpu(), of_weights=of_weights)
        for name, model in models.items():
            got = gradient(model, channels_last(inputs), labels, of_weights=of_weights)
            errors[name] = float((got - true).norm() / true.norm())
    return errors


def errors_of_modules(device: torch.device) -> Iterator[tuple[str, dict[str, float]]]:
    """CNN-7 in two modules, on the sample's images. Its head pools with a window that overhangs."""
    batch = 50 if device.type == "cuda" else 4
    given = {"strategy": "fade", "model": "cnn7", "budgets": "2-modules"}
    experiment = RunExperiment(Settings.read(given).resolved())
    assert experiment.data
    images, tensors = experiment.data.shard(0)[:batch], experiment.start_tensors()
    inputs, labels = images.inputs(device), torch.tensor(images.labels, device=device)
    # As at an attack's start. On a flat background, rounding would decide each pool's winner.
    noise = torch.rand(inputs.shape, generator=torch.Generator().manual_seed(0))
    inputs += 0.2 * (noise.to(device) - 0.5)
    for span in experiment.plans[0].modules:
        module = assemble(experiment.costs.parts(span), tensors).to(device).eval()
        with torch.no_grad():
            features = module[:-1](inputs)
        yield experiment.architecture.label(span), errors_of(module, inputs, labels)
        inputs = features
