"""A stock diffusers pipeline whose denoiser sleeps, as a CPU does while its GPU works."""

import functools
import os
import time
from pathlib import Path


def environment(call_seconds):
    """For a process that is to run it."""
    here = Path(__file__).parent
    path = os.pathsep.join(filter(None, [str(here / "startup"), os.environ.get("PYTHONPATH"), str(here.parents[1])]))
    return {"PYTHONPATH": path, "SLEEPER_SECONDS": call_seconds, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": 1}


def install():
    from diffusers import UNet2DModel
    from diffusers.models.unets.unet_2d import UNet2DOutput

    @functools.wraps(UNet2DModel.forward)
    def forward(self, sample, *args, **kwargs):
        time.sleep(float(os.environ["SLEEPER_SECONDS"]))
        return UNet2DOutput(sample * 0.5)

    UNet2DModel.forward = forward


def saved(folder):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = UNet2DModel(sample_size=16, layers_per_block=1, norm_num_groups=4, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(folder)
    return folder
