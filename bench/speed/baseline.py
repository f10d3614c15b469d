"""Diffusers by itself, one job at a time, from the call to a stored file. This runs in a process of its own."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from diffusers import DiffusionPipeline
from PIL import Image

from farm.spec.resolve import DEFAULT_CRF
from farm_worker.media import video
from farm_worker.media.frame_zips import PNG_OPTIONS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WRITERS = 4
RATE = Fraction(16)

for library in (diffusers, transformers):
    library.utils.logging.disable_progress_bar()


@dataclass(frozen=True)
class RenderSeconds:
    pipeline: float
    writing: float
    """From the end of the last pipeline call until all files are written."""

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
        """Other threads write each job's file, while the GPU goes on to the next job."""
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(WRITERS) as writers:
            started = time.perf_counter()
            writes = []
            for number, job in enumerate(jobs):
                [output] = self._call(job, output_type="pt")
                writes.append(writers.submit(self._write, _to_bytes(output), Path(scratch, str(number))))
            rendered = time.perf_counter()
            for write in writes:
                write.result()
            written = time.perf_counter()
        torch.cuda.empty_cache()
        return RenderSeconds(rendered - started, written - rendered)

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

    def _write(self, pixels, path):
        """With the farm's own encoders and their settings."""
        if self._is_video:
            video.encode_clip(path.with_suffix(".mp4"), pixels, RATE, video.h264(DEFAULT_CRF), check=lambda: None)
        else:
            Image.fromarray(pixels).save(path.with_suffix(".png"), **PNG_OPTIONS)


def _to_bytes(output):
    """A picture or frames, rounded on the GPU so that little is copied."""
    return (output.float() * 255).round().byte().movedim(-3, -1).contiguous().cpu().numpy()


_baseline = Baseline()


def call(method, *arguments, **keywords):
    """Call a method of this process's one Baseline."""
    return getattr(_baseline, method)(*arguments, **keywords)
