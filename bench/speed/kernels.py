"""On a Hopper GPU: FP8 attention's error on activations with outliers.

./run python -m bench.speed.kernels
"""

import torch
from torch.nn.functional import scaled_dot_product_attention

from farm_worker.speed import flash_attention, fp8
from farm_worker.speed.distance import relative_l2

HEAD_CHANNELS = 128


def heads_with(outliers):
    """Query, key and value, each of rows by tokens by heads by channels."""
    query, key, value = torch.randn(3, 1, 16384, 2, HEAD_CHANNELS, device="cuda")
    if outliers == "channels":
        query[..., :3] *= 8
        key[..., :3] *= 8
        value[..., :3] *= 50
    if outliers == "shift":
        key[..., :4] += 30
        value[..., :4] += 30
    if outliers == "tokens":
        key[:, ::1000] *= 3
        value[:, ::1000] *= 300
    return query, key, value


def report_attention_error(outliers):
    """The scale is set so that the scores always have a standard deviation of two."""
    query, key, value = heads_with(outliers)
    scores = query[0, :512, 0] @ (key - key.mean(1))[0, :, 0].T
    scale = 2 / float(scores.std())
    heads = [tensor.bfloat16() for tensor in (query, key, value)]
    heads_first = [tensor.float().transpose(1, 2) for tensor in heads]
    wanted = scaled_dot_product_attention(*heads_first, scale=scale).transpose(1, 2)
    scaled = flash_attention.attend_in_fp8(*heads, scale, HEAD_CHANNELS)
    cast_heads = [tensor.clamp(-fp8.FP8_MAX, fp8.FP8_MAX).to(fp8.FP8) for tensor in heads]
    cast = flash_attention.flash(*cast_heads, scale)
    print(f"{outliers}: {relative_l2(scaled, wanted):.1%}; a bare cast {relative_l2(cast, wanted):.1%}")


def main():
    for outliers in ("none", "channels", "shift", "tokens"):
        report_attention_error(outliers)


if __name__ == "__main__":
    main()
