"""Diffusers by itself, one job at a time, from the call to a stored file. This runs in a process of its own."""

import tempfile
import time
from pathlib import Path

import diffusers
import torch
import transformers
from diffusers import DiffusionPipeline
from diffusers.utils.export_utils import encode_video

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
held = {}
for library in (diffusers, transformers):
    library.utils.logging.disable_progress_bar()


def load(folder, dtype):
    """As its model card says to: Wan's VAE in float32."""
    dtype = getattr(torch, dtype) if DEVICE == "cuda" else torch.float32
    video = "Wan" in (folder / "model_index.json").read_text()
    pipeline = DiffusionPipeline.from_pretrained(
        folder, dtype={"default": dtype, "vae": torch.float32 if video else dtype}
    )
    pipeline.set_progress_bar_config(disable=True)
    held.update(pipeline=pipeline.to(DEVICE), video=video, folder=folder, dtype=dtype)


def tune(whole):
    """The switches of diffusers' own guide. `whole` compiles the denoiser as one CUDA graph, and not block by block.

    Its attention is cuDNN's already: diffusers' FlashAttention-3 backends need a build from source, or the Hub.
    """
    pipeline = held["pipeline"]
    denoiser = pipeline.components.get("unet") or pipeline.transformer
    if DEVICE == "cpu":
        return
    if held["video"]:
        pipeline.vae.half()
    else:
        denoiser.to(memory_format=torch.channels_last)
        pipeline.vae.to(memory_format=torch.channels_last)
        pipeline.vae.decoder.compile()
    if whole:
        denoiser.compile(mode="reduce-overhead")
    else:
        denoiser.compile_repeated_blocks()


def untune():
    pipeline = held["pipeline"]
    torch.compiler.set_stance("force_eager")
    stock = type(pipeline.vae).from_pretrained(
        held["folder"] / "vae", dtype=torch.float32 if held["video"] else held["dtype"]
    )
    pipeline.vae = stock.to(DEVICE)
    if "unet" in pipeline.components:
        pipeline.unet.to(memory_format=torch.contiguous_format)
    torch.cuda.empty_cache()


def _call(job, **more):
    arguments = {name: value for name, value in job.items() if name != "seed"}
    return held["pipeline"](**arguments, **more, generator=torch.Generator().manual_seed(job["seed"]))[0]


def render(jobs):
    """Seconds in the pipeline, and seconds writing files."""
    rendering = writing = 0
    with tempfile.TemporaryDirectory() as scratch:
        for job in jobs:
            started = time.perf_counter()
            [result] = _call(job)
            rendered = time.perf_counter()
            if held["video"]:
                encode_video(result, fps=16, output_path=str(Path(scratch, "out.mp4")))
            else:
                result.save(Path(scratch, "out.png"), compress_level=3)
            rendering, writing = rendering + rendered - started, writing + time.perf_counter() - rendered
    torch.cuda.empty_cache()
    return rendering, writing


def denoise(job):
    """Seconds from the first step to the latents, and those."""
    pipeline, marks = held["pipeline"], []

    def progress_bar(*args, **kwargs):
        torch.zeros(1, device=DEVICE).item()  # waits for the text encoder
        marks.append(time.perf_counter())
        return type(pipeline).progress_bar(pipeline, *args, **kwargs)

    pipeline.progress_bar = progress_bar
    latents = _call(job, output_type="latent").float().cpu().numpy()
    seconds = time.perf_counter() - marks[0]
    del pipeline.progress_bar
    torch.cuda.empty_cache()
    return seconds, latents


def leave_free(size):
    """Takes the rest of the card, for as long as this process lives."""
    if DEVICE == "cuda":
        held["ballast"] = torch.empty(torch.cuda.mem_get_info()[0] - size, dtype=torch.uint8, device=DEVICE)
