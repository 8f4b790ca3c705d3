"""The local update on quicker forms of its module. It gives the same, up to rounding."""

import torch
from torch import Tensor, nn

from fade_flower.core.training.fast import rewrites
from fade_flower.core.training.fast.products import with_quick_products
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
        mixed_layout: bool = False,
        copies_frozen: bool = False,
        quick_products: bool = False,
    ) -> None:
        self.bfloat16 = bfloat16 or memory_plan.bfloat16
        self.lowers_update = bfloat16 and recipe.allows_bfloat16 and memory_plan.folds
        copies_frozen &= not memory_plan.stores
        self.relayout = rewrites.takes_channels_last(module)
        self.mixed_layout = mixed_layout and memory_plan.folds
        mixed = (
            rewrites.in_mixed_layout(module, tiled=self.relayout) if self.mixed_layout else module
        )
        rewrites.to_channels_last(module, frozen_too=copies_frozen, but=rewrites.wide_in(mixed))
        self.quick_products = quick_products and memory_plan.folds
        super().__init__(module, recipe, memory_plan)
        self.module = mixed

    def for_training(self, model: nn.Module) -> nn.Module:
        if self.lowers_update:
            return rewrites.Lowered(model)
        if self.mixed_layout:
            model = rewrites.in_mixed_layout(model, tiled=self.relayout)
        return with_quick_products(model) if self.quick_products else super().for_training(model)

    def for_attack(self) -> nn.Module:
        dtype = torch.bfloat16 if self.bfloat16 else None
        model = rewrites.folded_within(self.module, self.memory_plan, dtype)
        if self.bfloat16:
            return rewrites.Lowered(model)
        return with_quick_products(model) if self.quick_products else model

    def laid_out(self, inputs: Tensor) -> Tensor:
        return rewrites.channels_last(inputs) if self.relayout else inputs.contiguous()
