"""The demo model with a solver and a decoder that go wrong on demand.

The number of steps picks the fault.
"""

import json
import os
import shutil
import time
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, ModelMixin, SchedulerMixin, UniPCMultistepScheduler

from farm.models.presets import DEMO_FOLDER

__all__ = ["ModelMixin", "SchedulerMixin"]  # diffusers looks here for the base classes
ENVIRONMENT = {"PYTHONPATH": f"{Path(__file__).parent / 'startup'}:{Path(__file__).parents[2]}"}
"""For a worker that is to load it."""

CRASH, HANG, CUDA_FAULT, NAN, BUG, REFUSAL, NEEDS_TILING, NEVER_FITS = range(13, 21)


class Solver(UniPCMultistepScheduler):
    def set_timesteps(self, num_inference_steps=None, device=None):
        if num_inference_steps == REFUSAL:
            raise ValueError("That many steps won't do.")
        super().set_timesteps(num_inference_steps, device)

    def step(self, model_output, *args, **kwargs):
        fault = int(os.environ.get("EVERY_JOB_FAULT", self.num_inference_steps))
        if self.step_index == 8:
            if fault == CRASH:
                os._exit(139)
            if fault == HANG:
                time.sleep(3600)
            if fault == CUDA_FAULT:
                raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
            if fault == BUG:
                raise RuntimeError("a bug in the solver")
            if fault == NAN:
                model_output = model_output * torch.nan
        Decoder.fault = fault
        return super().step(model_output, *args, **kwargs)


class Decoder(AutoencoderKLWan):
    fault = None

    def decode(self, *args, **kwargs):
        if self.fault == NEVER_FITS or (self.fault == NEEDS_TILING and not self.use_tiling):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().decode(*args, **kwargs)


def saved(folder):
    shutil.copytree(DEMO_FOLDER, folder)
    index = json.loads((folder / "model_index.json").read_text())
    index |= {"scheduler": [__name__, "Solver"], "vae": [__name__, "Decoder"]}
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder
