"""Sparse attention on the heads of a trained vision transformer, beside their exact outputs."""

from functools import cache
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from transformers import AutoModel

from farm_worker.speed.sparse import check, checked
from farm_worker.speed.sparse.heads import DENSE
from farm_worker.speed.sparse.layout import Grid, layout_of
from tests.support.video_heads import as_heads, errors_by_head, exact_attention

MODEL = "facebook/dinov2-small"
PATCH = 14
PIXEL_MEAN = 0.45
PIXEL_DEVIATION = 0.226


class Outcomes(NamedTuple):
    """One value for each head."""

    densities: torch.Tensor
    estimated_errors: torch.Tensor
    true_errors: torch.Tensor


@cache
def load_model():
    return AutoModel.from_pretrained(MODEL, attn_implementation="sdpa")


@torch.no_grad()
def trained_heads(picture, side):
    """The query, key and value of all layers' heads, for a PIL picture scaled to that many tokens a side."""
    pixels = np.array(picture.convert("RGB").resize((side * PATCH, side * PATCH)))
    normalized = (torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255 - PIXEL_MEAN) / PIXEL_DEVIATION
    functional = torch.nn.functional
    with mock.patch.object(
        functional, "scaled_dot_product_attention", wraps=functional.scaled_dot_product_attention
    ) as spy:
        load_model()(normalized)
    layers = [torch.stack(call.args[:3]) for call in spy.call_args_list]
    return torch.cat(layers, dim=2).transpose(2, 3)


def outcomes(query, key, value, grid: Grid):
    """What the check gives each head of one row, and how far off that really is."""
    heads = as_heads(query, key, value)
    layout = layout_of(grid, query.shape[1], query.device)
    blocks = checked.blocks_of(heads, layout)
    counts, estimated_errors = check.check(blocks, heads, layout)
    true_errors = errors_by_head(blocks.attend(counts), exact_attention(query, key, value))
    is_dense = counts[0] == DENSE
    densities = torch.where(is_dense, 1, counts[0] / layout.pooled_blocks)
    return Outcomes(densities, estimated_errors[0], torch.where(is_dense, 0, true_errors[0]))
