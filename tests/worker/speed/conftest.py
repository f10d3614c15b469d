"""Stands in for the kernel that only a GPU has."""

import torch
from torch.nn import functional

from farm_worker.speed import flash_attention


@flash_attention.flash.register_kernel("cpu")
def _flash_on_a_cpu(query, key, value, scale, query_scale=None, key_scale=None, value_scale=None, key_counts=None):
    """The same sums from the same rounded inputs, so that all around the GPU's kernel can be tested without one."""
    heads = [tensor.float() for tensor in (query, key, value)]
    for tensor, head_scale in zip(heads, (query_scale, key_scale, value_scale), strict=True):
        if head_scale is not None:
            tensor *= head_scale[:, None, :, None]
    visible = None if key_counts is None else torch.arange(key.shape[1]) < key_counts.view(-1, 1, 1, 1)
    heads_first = [tensor.transpose(1, 2) for tensor in heads]
    wide = functional.scaled_dot_product_attention(*heads_first, visible, scale=scale)
    return wide.transpose(1, 2).bfloat16().contiguous()
