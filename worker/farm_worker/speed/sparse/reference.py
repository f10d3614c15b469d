"""Sparse attention in plain PyTorch. It says what the Triton kernels must compute, and saves no time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from farm_worker.speed.sparse.heads import DENSE, Heads, Sampled
from farm_worker.speed.sparse.layout import BLOCK, Layout


class ReferenceBlocks:
    def __init__(self, heads: Heads, layout: Layout) -> None:
        self._heads = heads
        self._layout = layout

    def query_deviations(self) -> Tensor:
        pooled_tokens = self._layout.order[: self._layout.pooled_slots]
        blocks = torch.unflatten(self._heads.query.float()[:, pooled_tokens], 1, (-1, BLOCK))
        return (blocks - blocks.mean(2, keepdim=True)).square().sum(-1).flatten(1, 2).mT

    def sample(self, slots: Tensor, counts: Tensor) -> Sampled:
        by_head = [
            torch.stack([self._attend(row, head, slots[row, head], count) for count in counts.tolist()])
            for row, head in self._each_head()
        ]
        outputs = torch.stack(by_head).unflatten(0, self._heads.score_scale.shape)
        exact = outputs[:, :, -1:]
        errors = outputs[:, :, :-1] - exact
        if self._heads.mean_value is not None:
            exact = exact + self._heads.mean_value[:, 0, :, None, None]
        return Sampled(errors.square().sum(-1), exact.square().sum(-1))

    def attend(self, counts: Tensor) -> Tensor:
        output = torch.zeros_like(self._heads.query, dtype=self._heads.output_dtype)
        slots = torch.arange(output.shape[1], device=output.device)
        for row, head in self._each_head():
            count = int(counts[row, head])
            if count != DENSE:
                output[row, self._layout.order[slots], head] = self._attend(row, head, slots, count).to(output.dtype)
        return output

    def _each_head(self) -> Iterator[tuple[int, int]]:
        rows, heads = self._heads.score_scale.shape
        return ((row, head) for row in range(rows) for head in range(heads))

    def _attend(self, row: int, head: int, slots: Tensor, count: int) -> Tensor:
        """The outputs of the queries in some slots, with `count` blocks computed for each block of queries."""
        heads = self._heads
        order = self._layout.order[: heads.query.shape[1]]
        query, key, value = (tensor[row, :, head].float()[order] for tensor in (heads.query, heads.key, heads.value))

        chosen = self._choose(query, key, count)[slots // BLOCK]
        bias_by_key = torch.zeros(len(slots), len(key), device=key.device)
        bias_by_key[:, : self._layout.pooled_slots] = torch.where(chosen, 0, -math.inf).repeat_interleave(BLOCK, 1)
        bias_by_key[:, order >= heads.key_counts[row]] = -math.inf
        bias_by_block = torch.where(chosen, -math.inf, math.log(BLOCK))  # a pooled key stands for that many

        scores = query[slots] @ torch.cat([key, self._pool(key)]).T * heads.score_scale[row, head]
        weights = (scores + torch.cat([bias_by_key, bias_by_block], dim=1)).softmax(1)
        return weights @ torch.cat([value, self._pool(value)]) * heads.value_scale[row, head]

    def _choose(self, query: Tensor, key: Tensor, count: int) -> Tensor:
        """For each block of queries, whether each pooled block of keys is computed."""
        scores = self._pool(query) @ self._pool(key).T
        chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(1, scores.topk(count).indices, value=True)
        return torch.cat([chosen, chosen.new_ones(self._layout.exact_blocks, len(chosen))])

    def _pool(self, tokens: Tensor) -> Tensor:
        return torch.unflatten(tokens[: self._layout.pooled_slots], 0, (-1, BLOCK)).mean(1)
