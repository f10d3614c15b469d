"""What packed weights and LoRAs cost a call: two blocks of Wan 14B, at 480p and 81 frames. Random weights.

./run python -m bench.speed.checkpoints [FORMAT ...]
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import diffusers
import gguf
import torch
from safetensors.torch import save_file

from bench.speed.call_timing import best_seconds
from farm_worker.protocol import LoraFile
from farm_worker.runners.diffusers.checkpoints import gguf_file
from farm_worker.runners.diffusers.checkpoints.packed_linear import PackedLinear
from farm_worker.runners.diffusers.checkpoints.stored import Floats, Stored
from farm_worker.runners.diffusers.lora import Adapters
from farm_worker.speed.recipe import STOCK, Recipe
from farm_worker.speed.regions import Regions, blocks_of, configure_compiler

DEVICE = torch.device("cuda:0")
FORMATS = ("bf16", "FP8", "Q8_0", "Q4_K")
CONFIG = {"num_layers": 2}
LATENTS = (1, 16, 21, 60, 104)
RANK = 64
LOSSLESS = Recipe(compiled=True, rewrites=True, attention_kernel="FlashAttention-3")


def random_weight(shape: tuple[int, int], form: str) -> Stored:
    if form == "FP8":
        values = torch.randn(shape, device=DEVICE).to(torch.float8_e4m3fn)
        return Stored(values.view(torch.int8), Floats(values.dtype), shape, torch.full((1, 1), 0.01, device=DEVICE))
    kind = gguf.GGMLQuantizationType[form]
    small_bytes = torch.randint(16, gguf.quant_shape_to_byte_shape(shape, kind), dtype=torch.int8, device=DEVICE)
    return Stored(small_bytes, gguf_file.Blocks(int(kind), *gguf.GGML_QUANT_SIZES[kind]), shape)


def block_layers(model: torch.nn.Module) -> dict[str, torch.nn.Linear]:
    layers = model.named_modules()
    return {path: layer for path, layer in layers if path.startswith("blocks") and isinstance(layer, torch.nn.Linear)}


def build(form: str) -> torch.nn.Module:
    with DEVICE:
        model = diffusers.WanTransformer3DModel(**CONFIG).bfloat16()
    if form != "bf16":
        for path, layer in block_layers(model).items():
            weight = random_weight(tuple(layer.weight.shape), form)
            packed = PackedLinear(weight, has_bias=True, compute_dtype=torch.bfloat16)
            packed.bias = layer.bias
            model.set_submodule(path, packed)
    return model


def write_lora(model: torch.nn.Module, path: Path) -> LoraFile:
    """One that changes every layer of every block by about 0.1%."""
    tensors = {}
    for name, layer in block_layers(model).items():
        tensors[f"{name}.lora_down.weight"] = 1e-3 * torch.randn(RANK, layer.in_features).bfloat16()
        tensors[f"{name}.lora_up.weight"] = 1e-3 * torch.randn(layer.out_features, RANK).bfloat16()
    save_file(tensors, path)
    return LoraFile(path, "style", "style", scale=1.0)


def milliseconds(work: Callable[[], object]) -> str:
    work()  # compiles
    return f"{1000 * best_seconds(work):.1f} ms"


@torch.no_grad()
def measure(form: str, scratch: Path) -> None:
    model = build(form)
    latents = torch.randn(LATENTS, device=DEVICE, dtype=torch.bfloat16)
    text = torch.randn(1, 512, model.config.text_dim, device=DEVICE, dtype=torch.bfloat16)
    timestep = torch.tensor([500], device=DEVICE)
    regions = Regions(blocks_of(model))
    pipeline = diffusers.WanPipeline(None, None, None, None, transformer=model)
    adapters = Adapters(pipeline, DEVICE)
    files = [write_lora(model, scratch / f"{form}.safetensors")]

    def report(case: str, recipe: Recipe) -> None:
        regions.use(recipe)
        print(f"{form}, {case}: {milliseconds(lambda: model(latents, timestep, text))}", flush=True)

    def merge_and_remove() -> None:
        adapters.apply(files, lambda weight: None, merge=True)
        adapters.remove()

    report("uncompiled", STOCK)
    report("lossless", LOSSLESS)
    if form == "bf16":
        print(f"{form}, merging a LoRA and removing it: {milliseconds(merge_and_remove)}", flush=True)
    adapters.apply(files, lambda weight: None, merge=False, fair_rounding=True)
    report("uncompiled, with a LoRA beside the weights", STOCK)
    report("lossless, with a LoRA beside the weights", LOSSLESS)


if __name__ == "__main__":
    configure_compiler(lambda compiling: None)
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or FORMATS:
            measure(name, Path(folder))
