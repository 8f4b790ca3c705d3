"""An encoder's own modules as layers that each take one tensor. Padding stays all zeros."""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fade_flower.methods.text.inputs import is_token, shifts_in, tokens_in

# A device then never has to hold or receive more of the table at once.
SHARD_BYTES = 4 * 2**20
# On a CPU, texts of like length go through a block together, which spares half of the work.
TEXTS_AT_ONCE = 8


class Embeddings(nn.Module):
    """Embeds tokens by a table in shards, which share their memory with the model's."""

    def __init__(self, own: Any, tokenizer: Tensor) -> None:
        super().__init__()
        table = own.word_embeddings.weight.data
        shards = torch.split(table, SHARD_BYTES // (4 * table.shape[1]))
        self.words = nn.ParameterList(map(nn.Parameter, shards))
        self.tokenizer = nn.Parameter(tokenizer, requires_grad=False)
        self.rest = copy.copy(own)
        self.rest._modules = {n: m for n, m in own._modules.items() if n != "word_embeddings"}

    def forward(self, inputs: Tensor) -> Tensor:
        words = self._looked_up(tokens_in(inputs)) + shifts_in(inputs)
        outputs: Tensor = self.rest(input_ids=None, inputs_embeds=words)
        return outputs * is_token(inputs)[..., None]

    def _looked_up(self, tokens: Tensor) -> Tensor:
        first = self.words[0]
        if tokens.is_meta:  # The planner's, which has no values.
            return F.embedding(tokens, first)
        places, rows = tokens.flatten() // len(first), tokens.flatten() % len(first)
        words = torch.zeros(len(rows), first.shape[1], dtype=first.dtype, device=tokens.device)
        for place, shard in enumerate(self.words):
            [chosen] = (places == place).nonzero(as_tuple=True)
            words.index_put_((chosen,), F.embedding(rows[chosen], shard))
        return words.view(*tokens.shape, -1)


class Block(nn.Module):
    def __init__(self, own: nn.Module) -> None:
        super().__init__()
        self.own = own

    def forward(self, features: Tensor) -> Tensor:
        present = is_token(features)
        if features.is_cuda or len(features) <= TEXTS_AT_ONCE:
            return self._attended(features, present)
        order = (lengths := present.sum(dim=1)).argsort(stable=True)
        count, longest = math.ceil(len(features) / TEXTS_AT_ONCE), features.shape[1]
        outputs = []
        for own, rows in zip(
            *(each.tensor_split(count) for each in (features[order], order)), strict=True
        ):
            length = longest if own.is_meta else int(lengths[rows[-1]])
            done = self._attended(own[:, :length], present[rows, :length])
            outputs.append(F.pad(done, (0, 0, 0, longest - length)))
        return torch.cat(outputs)[order.argsort()]

    def _attended(self, features: Tensor, present: Tensor) -> Tensor:
        mask = torch.where(present, 0.0, -math.inf).to(features.dtype)[:, None, None]
        outputs: Tensor = self.own(features, attention_mask=mask)
        return outputs * present[..., None]


class FirstToken(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return features[:, 0]


class MeanOfTokens(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        present = is_token(features)[..., None]
        return (features * present).sum(dim=1) / present.sum(dim=1)
