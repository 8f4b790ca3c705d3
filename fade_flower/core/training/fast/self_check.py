"""Whether a fast path gives what the eager step gives, up to a GPU's rounding.

Each limit is a share of the effect that is compared, so a path that does nothing is off by 1.

The limits were set with simulated rounding, and not on a GPU. They find a broken path, and not one
that is a few percent off.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fade_flower.core.training.attacks import eval_mode, noise_like

# Rounding switches a few ReLUs and pools, so gradients differ by far more than it does.
GRADIENT_LIMIT, TIMES_ROUNDING = 0.15, 1.5
# An attack follows its gradient's signs. It is off by this much when one in seven has flipped.
ATTACK_LIMIT = 0.75
# Some optimisers follow the signs too. Rounding turns an update, but hardly changes its length.
UPDATE_LIMIT, LENGTH_LIMIT, LOSS_LIMIT = 0.6, 0.15, 0.02


class Mismatch(Exception):
    """This is raised if a fast path gives another result than the eager step."""


def norm(tensors: Sequence[Tensor]) -> float:
    """Return the norm of all the floating-point tensors together.

    It is not finite if any value is not.
    """
    floats = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.numel()]
    return math.hypot(*torch.stack(torch._foreach_norm(floats)).tolist()) if floats else 0


def distance(these: Sequence[Tensor], those: Sequence[Tensor]) -> float:
    pairs = zip(these, those, strict=True)
    return norm([this - that for this, that in pairs if this.is_floating_point()])


def _require(error: float, limit: float, what: str) -> None:
    if not error <= limit:  # Also if it is NaN.
        raise Mismatch(f"its {what} differs from the eager step's")


def _input_gradient(model: nn.Module, inputs: Tensor) -> list[Tensor]:
    """Return the input's gradient for a fixed mix of the outputs, so that it holds for any loss."""
    with eval_mode(model):
        outputs = model(inputs := inputs.detach().requires_grad_())
        return list(torch.autograd.grad(outputs, inputs, noise_like(outputs, seed=0) - 0.5))


def check_gradient(fast: nn.Module, eager: nn.Module, exact: nn.Module, inputs: Tensor) -> None:
    """Raise Mismatch if the input's gradient in `fast` is too far from that in `exact`.

    `eager` has the precision of `fast`, and shows how far that alone strays from `exact`.
    """
    got, rounded, expected = (_input_gradient(model, inputs) for model in (fast, eager, exact))
    rounding = TIMES_ROUNDING * distance(rounded, expected)
    limit = math.hypot(GRADIENT_LIMIT * norm(expected), rounding)
    _require(distance(got, expected), limit, "input gradient")


def check_attack(got: Tensor, expected: Tensor, start: Tensor, clean: Tensor) -> None:
    """Raise Mismatch if two attacks end too far apart.

    That is measured by the way from the random start, which alone must not pass for an attack.
    """
    way = distance([expected], [start]) or distance([expected], [clean])
    _require(distance([got], [expected]), ATTACK_LIMIT * way, "attack")


@torch.no_grad()
def check_update(got: nn.Module, expected: nn.Module, before: nn.Module) -> None:
    """Raise Mismatch if two updates differ too much.

    Weights and buffers are compared apart, since BatchNorm's statistics move much further.
    """
    for tensors_of in (nn.Module.parameters, nn.Module.buffers):
        new, right, old = (list(tensors_of(module)) for module in (got, expected, before))
        length, rounding = distance(right, old), torch.finfo(torch.float32).eps * norm(old)
        _require(distance(new, right), UPDATE_LIMIT * length + rounding, "update")
        _require(abs(distance(new, old) - length), LENGTH_LIMIT * length + rounding, "update")


def check_loss(got: float, expected: float) -> None:
    _require(abs(got - expected), LOSS_LIMIT * max(1, abs(expected)), "loss")
