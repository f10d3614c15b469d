"""One denoiser call of Wan 14B at 480p, on a card that is too small for it, beside the whole card.

./run python -m bench.speed.memory

Random weights. It needs a Hopper GPU with 50 GB free, and 35 GB of RAM. Smaller cards are made by capping torch's
allocator, so the link to the host is this machine's.
"""

import copy
import gc
import time
from contextlib import contextmanager
from dataclasses import replace

import diffusers
import torch
import transformers

from bench import command_line, models
from farm.spec.card import Options
from farm_worker.runners.diffusers.placement import Placement
from farm_worker.speed.recipe import STOCK, Recipe
from farm_worker.speed.regions import Regions, blocks_of, configure_compiler

GIB = 2**30
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
LOSSLESS = Recipe(compiled=True, rewrites=True, attention_kernel="FlashAttention-3")
RECIPES = {"lossless": LOSSLESS, "fast": replace(LOSSLESS, fp8_linear=True, fp8_attention=True)}
TIMED_CALLS = 1
"""After the first, which compiles and uploads. A call takes seconds, so one is steady enough."""


class Wan:
    """The parts of a pipeline on the host, and the arguments of a call."""

    def __init__(self, *, toy):
        text_encoder = models.UMT5_XXL | (models.TOY_T5 if toy else {})
        with torch.device(DEVICE):
            self.denoiser = _in_bfloat16(diffusers.WanTransformer3DModel, **models.TOY_WAN_TRANSFORMER if toy else {})
        self.denoiser.cpu()
        with torch.device("meta"):
            self.text_encoder = _in_bfloat16(transformers.UMT5EncoderModel, transformers.UMT5Config(**text_encoder))
        self.text_encoder.to_empty(device="cpu").tie_weights()  # only its size matters
        self.vae = diffusers.AutoencoderKLWan(**models.TOY_WAN_VAE if toy else {})
        latents = (1, 16, 1, 4, 4) if toy else (1, 16, 21, 60, 104)
        shapes = [latents, (1,), (1, 512, self.denoiser.config.text_dim)]
        self.arguments = [torch.randn(shape, device=DEVICE, dtype=torch.bfloat16) for shape in shapes]

    @contextmanager
    def on_card(self, gib, *, experts=1):
        """Gives the denoisers of a pipeline that is placed as a worker would, and has encoded a prompt."""
        pipeline = diffusers.WanPipeline(
            tokenizer=None,
            text_encoder=_sharing_weights(self.text_encoder),
            transformer=_sharing_weights(self.denoiser),
            transformer_2=_sharing_weights(self.denoiser) if experts == 2 else None,
            vae=_sharing_weights(self.vae),
            scheduler=None,
        )
        with _capped(gib):
            placement = Placement(pipeline, Options(), DEVICE)
            placement.move_to_device()
            pipeline.text_encoder(torch.zeros(1, 512, dtype=torch.long, device=DEVICE))
            yield [pipeline.transformer, pipeline.transformer_2][:experts]
            placement.move_to_host()

    def time_calls(self, denoiser, recipe):
        """Returns the first call's seconds, a later call's, and the output."""
        Regions(blocks_of(denoiser)).use(recipe)
        seconds = []
        for _ in range(1 + TIMED_CALLS):
            started = time.perf_counter()
            output = denoiser(*self.arguments)[0].cpu()
            seconds.append(time.perf_counter() - started)
        return seconds[0], min(seconds[1:]), output


def _in_bfloat16(kind, *args, **kwargs):
    torch.set_default_dtype(torch.bfloat16)
    try:
        return kind(*args, **kwargs).eval()
    finally:
        torch.set_default_dtype(torch.float32)


def _sharing_weights(module):
    """A copy that takes no more RAM."""
    return copy.deepcopy(module, {id(weight): torch.nn.Parameter(weight.data) for weight in module.parameters()})


@contextmanager
def _capped(gib):
    if DEVICE.type != "cuda":
        yield
        return
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(1.0, gib * GIB / torch.cuda.mem_get_info()[1]))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def on_whole_card(wan):
    """Returns a call's seconds and its output, for each quality."""
    denoiser = _sharing_weights(wan.denoiser).to(DEVICE)
    baselines = {}
    for quality, recipe in ({"plain": STOCK} | RECIPES).items():
        _, seconds, output = wan.time_calls(denoiser, recipe)
        print(f"The whole card, {quality}: {seconds:.2f} s", flush=True)
        baselines[quality] = (seconds, output)
    return baselines


def report(label, wan, denoiser, quality, baselines):
    first, seconds, output = wan.time_calls(denoiser, RECIPES[quality])
    whole_seconds, whole_output = baselines[quality]
    plain_seconds, _ = baselines["plain"]
    print(
        f"{label}, {quality}: {seconds:.2f} s, and {first:.2f} s for the first call; "
        f"{seconds / whole_seconds:.2f} times the whole card's time; {plain_seconds / seconds:.2f} times as fast as "
        f"plain; {'the same' if torch.equal(output, whole_output) else 'ANOTHER'} output",
        flush=True,
    )


@torch.no_grad()
def main():
    # The defaults are what a 24 GB and an 80 GB card leave beside CUDA's own memory.
    options = command_line.read_options(__doc__, toy=False, small_gib=23.0, large_gib=78.0)
    configure_compiler(lambda compiling: None)
    wan = Wan(toy=options.toy)
    baselines = on_whole_card(wan)
    with wan.on_card(options.small_gib) as [denoiser]:
        for quality in RECIPES:
            report(f"14B within {options.small_gib:g} GiB", wan, denoiser, quality, baselines)
    with wan.on_card(options.large_gib, experts=2) as experts:
        for number, expert in enumerate(experts, 1):
            report(f"A14B within {options.large_gib:g} GiB, expert {number}", wan, expert, "fast", baselines)


if __name__ == "__main__":
    main()
