"""Compares tensors, and stands in for the kernel that only a GPU has."""

from torch.nn import functional

from farm_worker.speed import flash_attention


def relative_error(found, wanted):
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())


@flash_attention.flash.register_kernel("cpu")
def _flash_on_a_cpu(query, key, value, scale, *head_scales):
    """The same sums from the same rounded inputs, so that all around the GPU's kernel can be tested without one."""
    heads = [tensor.float() for tensor in (query, key, value)]
    for tensor, head_scale in zip(heads, head_scales, strict=False):
        if head_scale is not None:
            tensor *= head_scale[:, None, :, None]
    wide = functional.scaled_dot_product_attention(
        *(tensor.transpose(1, 2) for tensor in heads),
        scale=scale,
    )
    return wide.transpose(1, 2).bfloat16().contiguous()
