"""What a GPU takes beyond a job's tensors. These figures are modelled: none was measured on one."""

import math

from fade_flower.core.hardware import Gpu
from fade_flower.core.memory import CUBLAS_WORKSPACE_BYTES, MIB

# torch reserves 20 MiB for a tensor of 1 to 10 MiB, and 2 MiB for a smaller one. The last block of
# each size may be all but empty, and the others have gaps.
SLACK_BYTES, SLACK_SHARE = 22 * MIB, 0.1
# cuBLAS and cuBLASLt each keep one for the forward pass's thread, and one for the backward pass's.
WORKSPACES = 4


def on_gpu(gpu: Gpu, tensors: int, message: int) -> int:
    """Return the peak bytes of a job with so many in tensors, whose message stays on the host."""
    held = tensors + WORKSPACES * CUBLAS_WORKSPACE_BYTES
    reserved = math.ceil(held * (1 + SLACK_SHARE)) + SLACK_BYTES
    return reserved + message if gpu.shares_memory else max(reserved, message)
