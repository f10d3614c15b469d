"""On a Hopper GPU: FP8 attention's error on activations with outliers, and where a denoiser's call goes.

./run python -m bench.speed.kernels 1.3b 14b flux
"""

import sys
from collections import Counter
from dataclasses import replace

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from torch.nn.functional import scaled_dot_product_attention

from bench.models import WAN_TRANSFORMERS
from farm_worker.speed import flash_attention, fp8
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.regions import Regions, blocks_of, configure_compiler
from tests.support.distance import distance

KERNEL_KINDS = {"FlashAttnFwd": "FlashAttention-3", "nvjet": "matrix products", "sdpa": "cuDNN's attention"}
"""By a part of the kernel's name."""
LOSSLESS = Recipe(compiled=True, attention_kernel="FlashAttention-3")
RECIPES = {"lossless": LOSSLESS, "FP8": replace(LOSSLESS, fp8_linear=True, fp8_attention=True)}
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
    print(f"{outliers}: {distance(scaled, wanted):.1%}; a bare cast {distance(cast, wanted):.1%}")


def few_blocks_of(name):
    """A model with only a few of its blocks, and the arguments of a call."""
    if name == "flux":
        model = FluxTransformer2DModel(num_layers=2, num_single_layers=4)
        shapes = [(1, 4096, 64), (1, 512, 4096), (1, 768), (1,), (4096, 3), (512, 3)]
    else:
        model = WanTransformer3DModel(**WAN_TRANSFORMERS[name] | {"num_layers": 6})
        shapes = [(1, 16, 21, 60, 104), (1,), (1, 512, 4096)]
    return model.bfloat16(), [torch.randn(shape).bfloat16() for shape in shapes]


def time_by_kernel_kind(model, arguments):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        model(*arguments)
        torch.cuda.synchronize()
    times = Counter()
    for kernel in profile.key_averages():
        kind = next((kind for mark, kind in KERNEL_KINDS.items() if mark in kernel.key), "the rest")
        times[kind] += kernel.device_time_total
    return times


def report_call(name):
    with torch.device("cuda"):
        model, arguments = few_blocks_of(name)
    wanted = model(*arguments)[0]
    regions = Regions(blocks_of(model))
    for label, recipe in RECIPES.items():
        regions.use(recipe)
        error = distance(model(*arguments)[0], wanted)
        times = time_by_kernel_kind(model, arguments)
        shares = ", ".join(f"{kind} {time / times.total():.0%}" for kind, time in times.most_common())
        print(f"{name}, {label}: {error:.1%} from plain; {shares}", flush=True)


@torch.no_grad()
def main():
    configure_compiler(lambda compiling: None)
    for outliers in ("none", "channels", "shift", "tokens"):
        report_attention_error(outliers)
    for name in sys.argv[1:]:
        report_call(name)


if __name__ == "__main__":
    main()
