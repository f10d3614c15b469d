"""On a Hopper GPU: FP8 attention's error on activations with outliers, and where a denoiser's call goes.

./run python -m bench.speed.kernels 1.3b 14b flux
"""

import sys
from collections import Counter

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from torch.nn.functional import scaled_dot_product_attention

from bench.models import WANS
from farm_worker.speed import fp8, kernels
from farm_worker.speed.regions import Regions, blocks_of, configure_compiler
from farm_worker.speed.rewrites import Kernels

KINDS = {"FlashAttention-3": "FlashAttnFwd", "matrix products": "nvjet", "cuDNN's attention": "sdpa"}


def distance(found, wanted):
    return f"{(found.float() - wanted.float()).norm() / wanted.float().norm():.1%}"


def attention_error(outliers):
    """The scale is set so that the scores always spread as widely, by two."""
    query, key, value = torch.randn(3, 1, 16384, 2, 128, device="cuda")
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
    scale = 2 / float((query[0, :512, 0] @ (key - key.mean(1))[0, :, 0].T).std())
    heads = [part.bfloat16() for part in (query, key, value)]
    wanted = scaled_dot_product_attention(*(part.float().transpose(1, 2) for part in heads), scale=scale).transpose(
        1, 2
    )
    cast = kernels.flash(*(part.clamp(-kernels.FP8_MAX, kernels.FP8_MAX).to(kernels.FP8) for part in heads), scale)
    print(f"{outliers}: {distance(fp8.attention(*heads, scale, 128), wanted)}; a bare cast {distance(cast, wanted)}")


def cut_down(name):
    """A few of the model's blocks, and the arguments of a call."""
    if name == "flux":
        model = FluxTransformer2DModel(num_layers=2, num_single_layers=4)
        shapes = [(1, 4096, 64), (1, 512, 4096), (1, 768), (1,), (4096, 3), (512, 3)]
    else:
        model = WanTransformer3DModel(**WANS[name][0] | {"num_layers": 6})
        shapes = [(1, 16, 21, 60, 104), (1,), (1, 512, 4096)]
    return model.bfloat16(), [torch.randn(shape).bfloat16() for shape in shapes]


def profile(name):
    with torch.device("cuda"):
        model, call = cut_down(name)
    wanted, regions = model(*call)[0], Regions(blocks_of(model))
    for allowed in (Kernels(flash=True), Kernels(flash=True, fp8_linear=True, fp8_attention=True)):
        regions.use(allowed)
        off, times = distance(model(*call)[0], wanted), Counter()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorded:
            model(*call)[0].sum().item()
        for kernel in recorded.key_averages():
            times[next((kind for kind, mark in KINDS.items() if mark in kernel.key), "the rest")] += (
                kernel.device_time_total
            )
        shares = ", ".join(f"{kind} {time / times.total():.0%}" for kind, time in times.most_common())
        print(f"{name}, {'FP8' if allowed.fp8_linear else 'lossless'}: {off} from plain; {shares}", flush=True)


if __name__ == "__main__":
    configure_compiler(lambda compiling: None)
    with torch.no_grad():
        for kind in ("none", "channels", "shift", "tokens"):
            attention_error(kind)
        for model in sys.argv[1:]:
            profile(model)
