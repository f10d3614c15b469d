"""Diffusers by itself, one job at a time, from the call to a stored file. This runs in a process of its own."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from diffusers import DiffusionPipeline
from diffusers.utils.export_utils import encode_video

from bench.timing import seconds_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

for library in (diffusers, transformers):
    library.utils.logging.disable_progress_bar()


@dataclass(frozen=True)
class RenderSeconds:
    pipeline: float
    writing: float

    @property
    def total(self):
        return self.pipeline + self.writing


@dataclass(frozen=True)
class Denoised:
    seconds: float
    """From the first step until the latents are there."""
    latents: np.ndarray


class Baseline:
    def load(self, folder, dtype_name):
        """Load a model as its card says to, which for Wan is with the VAE in float32."""
        dtype = getattr(torch, dtype_name) if DEVICE == "cuda" else torch.float32
        self._folder = folder
        self._is_video = "Wan" in (folder / "model_index.json").read_text()
        self._vae_dtype = torch.float32 if self._is_video else dtype
        pipeline = DiffusionPipeline.from_pretrained(folder, dtype={"default": dtype, "vae": self._vae_dtype})
        pipeline.set_progress_bar_config(disable=True)
        self._pipeline = pipeline.to(DEVICE)

    def tune(self, *, as_one_graph):
        """Apply diffusers' own guide to speed. The denoiser is compiled as one CUDA graph, or block by block.

        Its attention is cuDNN's already: diffusers' FlashAttention-3 backends need a build from source, or the Hub.
        """
        if DEVICE == "cpu":
            return
        pipeline = self._pipeline
        denoiser = pipeline.components.get("unet") or pipeline.transformer
        if self._is_video:
            pipeline.vae.half()
        else:
            denoiser.to(memory_format=torch.channels_last)
            pipeline.vae.to(memory_format=torch.channels_last)
            pipeline.vae.decoder.compile()
        if as_one_graph:
            denoiser.compile(mode="reduce-overhead")
        else:
            denoiser.compile_repeated_blocks()

    def untune(self):
        pipeline = self._pipeline
        torch.compiler.set_stance("force_eager")
        vae = type(pipeline.vae).from_pretrained(self._folder / "vae", dtype=self._vae_dtype)
        pipeline.vae = vae.to(DEVICE)
        if "unet" in pipeline.components:
            pipeline.unet.to(memory_format=torch.contiguous_format)
        torch.cuda.empty_cache()

    def render(self, jobs):
        in_pipeline = 0
        writing = 0
        with tempfile.TemporaryDirectory() as scratch:
            for job in jobs:
                started = time.perf_counter()
                [output] = self._call(job)
                in_pipeline += time.perf_counter() - started
                writing += seconds_of(self._write, output, Path(scratch))
        torch.cuda.empty_cache()
        return RenderSeconds(in_pipeline, writing)

    def denoise(self, job):
        pipeline = self._pipeline
        starts = []

        def progress_bar(*arguments, **keywords):
            """A pipeline asks for it just before its first step."""
            torch.zeros(1, device=DEVICE).item()  # waits for the text encoder
            starts.append(time.perf_counter())
            return type(pipeline).progress_bar(pipeline, *arguments, **keywords)

        pipeline.progress_bar = progress_bar
        latents = self._call(job, output_type="latent").float().cpu().numpy()
        seconds = time.perf_counter() - starts[0]
        del pipeline.progress_bar
        torch.cuda.empty_cache()
        return Denoised(seconds, latents)

    def leave_free(self, free_bytes):
        """Take the rest of the card, for as long as this process lives."""
        if DEVICE == "cuda":
            free, _ = torch.cuda.mem_get_info()
            self._ballast = torch.empty(free - free_bytes, dtype=torch.uint8, device=DEVICE)

    def _call(self, job, **more):
        arguments = {name: value for name, value in job.items() if name != "seed"}
        generator = torch.Generator().manual_seed(job["seed"])
        return self._pipeline(**arguments, **more, generator=generator)[0]

    def _write(self, output, folder):
        if self._is_video:
            encode_video(output, fps=16, output_path=str(folder / "out.mp4"))
        else:
            output.save(folder / "out.png", compress_level=3)


_baseline = Baseline()


def call(method, *arguments, **keywords):
    """Call a method of this process's one Baseline."""
    return getattr(_baseline, method)(*arguments, **keywords)
