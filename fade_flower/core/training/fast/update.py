"""The local update on quicker forms of its module. It gives the same, up to rounding."""

import torch
from torch import Tensor, nn

from fade_flower.core.training.fast import kernels, rewrites
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.recipe import RoundRecipe
from fade_flower.core.training.update import Update


class FastUpdate(Update):
    def __init__(
        self,
        module: nn.Sequential,
        recipe: RoundRecipe,
        memory_plan: MemoryPlan,
        *,
        bfloat16: bool = False,
        copies_frozen: bool = False,
        quick_kernels: bool = False,
    ) -> None:
        self.bfloat16 = bfloat16 or memory_plan.bfloat16
        self.lowers_update = bfloat16 and recipe.allows_bfloat16 and memory_plan.folds
        copies_frozen &= not memory_plan.stores
        self.relayout = rewrites.to_channels_last(module, frozen_too=copies_frozen)
        quick_kernels &= memory_plan.folds
        self.quick_kernels = quick_kernels and kernels.gains(module, bfloat16=self.bfloat16)
        super().__init__(module, recipe, memory_plan)

    def for_training(self, model: nn.Module) -> nn.Module:
        return self._quickened(super().for_training(model), lowered=self.lowers_update)

    def for_attack(self) -> nn.Module:
        dtype = torch.bfloat16 if self.bfloat16 else None
        model = rewrites.folded_within(self.module, self.memory_plan, dtype)
        return self._quickened(model, lowered=self.bfloat16)

    def _quickened(self, model: nn.Module, *, lowered: bool) -> nn.Module:
        model = kernels.QuickKernels(model) if self.quick_kernels else model
        return rewrites.Lowered(model) if lowered else model

    def laid_out(self, inputs: Tensor) -> Tensor:
        return rewrites.channels_last(inputs) if self.relayout else inputs.contiguous()
