"""What a device's processes take without a job, and the budget that its limit then leaves."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
import torch.nn.functional as F

from fade_flower.core import memory
from fade_flower.core.footprint import Allowance, taken_by
from fade_flower.core.hardware import has_bfloat16, shares_memory
from fade_flower.core.limits import AUTO_SHARE
from fade_flower.core.memory import MIB
from fade_flower.core.options import values
from fade_flower.core.options.budgets import parse_size, size_text
from fade_flower.errors import FadeError

# For what only a real job loads: its model's description, further kernels, and their buffers.
MARGIN, MARGIN_A_THREAD = 24 * MIB, 4 * MIB
# A budget then stays the same from one measurement to the next, as a rule, and so does the plan.
STEP = 4 * MIB


def measure_fixed_cost(device: torch.device) -> int:
    """Load the kernels that training needs, and return the bytes that the device then takes."""
    allowance = Allowance.given()
    family = allowance.family() if allowance else [psutil.Process()]
    is_shared = shares_memory(device)  # Then what the driver takes need not show as any process's.
    before, available = taken_by(family) if is_shared else 0, psutil.virtual_memory().available
    with ThreadPoolExecutor(1) as thread:  # Its handles pass to a job's thread when it ends.
        thread.submit(_load_kernels, device).result()
    memory.trim_heap()
    taken = taken_by(family)
    if is_shared:
        taken = max(taken, before + available - psutil.virtual_memory().available)
    return taken + MARGIN + MARGIN_A_THREAD * torch.get_num_threads()


def job_budget(asked: str, limit: int, fixed_cost: int, device: torch.device) -> int | None:
    """Return the `memory-budget` that was asked for, as far as a `limit` other than 0 leaves it."""
    is_auto = values.is_auto(asked)
    try:
        own = parse_size(asked).size if asked and not is_auto else None
    except ValueError as error:
        raise FadeError(f"memory-budget: {error}, or auto.") from None
    if not limit:
        return memory.auto_budget(device) if is_auto else own
    left = _left_by(limit, fixed_cost, device)
    return min(own or left, left)


def _left_by(limit: int, fixed_cost: int, device: torch.device) -> int:
    if (left := limit - fixed_cost) < STEP:
        raise FadeError(
            f"memory-limit: Python, torch and Flower take {size_text(fixed_cost)} on this device, "
            f"so {size_text(limit)} leaves nothing to train with. Raise it"
        )
    if device.type == "cuda" and not shares_memory(device):
        left = min(left, int(AUTO_SHARE * torch.cuda.mem_get_info(device)[0]))
    return max(STEP, left // STEP * STEP)


def _load_kernels(device: torch.device) -> None:
    # A CPU takes bfloat16 only where the budget has room to spare.
    is_lowered = device.type == "cuda" and has_bfloat16(device)
    for dtype in (torch.float32, *[torch.bfloat16] * is_lowered):
        maps, kernel, weights = (
            torch.ones(shape, dtype=dtype, device=device, requires_grad=True)
            for shape in ((8, 8, 8, 8), (8, 8, 3, 3), (64, 36))
        )
        features = F.batch_norm(F.conv2d(maps, kernel), None, None, training=True).relu()
        tokens = F.gelu(F.layer_norm(F.linear(features.flatten(2), weights), [64]))[None]
        mixed = F.scaled_dot_product_attention(tokens, tokens, tokens)
        loss = F.max_pool2d(mixed, 2).log_softmax(dim=-1).sum()
        torch.autograd.grad(loss, (maps, kernel, weights))[0].cpu()
