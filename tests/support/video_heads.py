"""Synthetic attention heads over a video's tokens, from sharply local to diffuse, as published profiles of Wan show."""

import torch

from farm_worker.speed.sparse.heads import Heads

CONTENT = 0.7
"""The standard deviation of the part of a score that doesn't depend on where the two tokens are."""
SHARPNESS = 10
"""How much higher a query scores its own place than a distant one."""


def video_heads(grid, reaches, channels=64, seed=0):
    """A query, key and value of one row, with a head for each reach: how far it looks along each side, in tokens.

    As with a rotary embedding, scores fall with distance. A reach of None makes a head of noise, which is not sparse.
    """
    generator = torch.Generator().manual_seed(seed)
    places = torch.cartesian_prod(*(torch.arange(side) for side in grid)).float()
    query, key, value = torch.randn(3, 1, grid.tokens, len(reaches), channels, generator=generator)
    for head, reach in enumerate(reaches):
        if reach is None:
            continue
        position = _waves(places / torch.tensor(reach), channels, generator) * SHARPNESS**0.5 * channels**0.25
        for heads in (query, key):
            heads[0, :, head] = position + heads[0, :, head] * CONTENT / (2 * SHARPNESS / channels**0.5) ** 0.5 / 2
        value[0, :, head] = value[0, :, head] / 2 + _waves(places / 4, channels, generator) * channels**0.5
    return query, key, value


def _waves(places, channels, generator):
    """Unit vectors, whose dot products fall like a bell curve with the distance between their places."""
    angles = places @ torch.randn(3, channels // 2, generator=generator)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * (2 / channels) ** 0.5


def exact_attention(query, key, value, key_counts=None):
    """In single precision, on rows by tokens by heads by channels."""
    mask = None
    if key_counts is not None:
        mask = torch.arange(key.shape[1], device=key.device) < key_counts[:, None, None, None]
    heads_first = [heads.float().transpose(1, 2) for heads in (query, key, value)]
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, mask).transpose(1, 2)


def errors_by_head(found, wanted):
    """Rows by heads: relative L2."""
    return (found.float() - wanted).norm(dim=(1, 3)) / wanted.norm(dim=(1, 3))


def as_heads(query, key, value):
    rows, tokens, heads, channels = query.shape
    ones = torch.ones(rows, heads, device=query.device)
    key_counts = torch.full([rows], tokens, dtype=torch.int32, device=query.device)
    return Heads(query.contiguous(), key.contiguous(), value.contiguous(), ones * channels**-0.5, ones, key_counts)
