"""A stock diffusers pipeline whose denoiser sleeps, as a CPU does while its GPU works."""

import functools
import os
import time
from pathlib import Path


def environment(call_seconds):
    """The variables that make a process's denoiser sleep."""
    here = Path(__file__).parent
    folders = [str(here / "startup"), os.environ.get("PYTHONPATH"), str(here.parents[1])]
    path = os.pathsep.join(folder for folder in folders if folder)
    return {"PYTHONPATH": path, "SLEEPER_SECONDS": call_seconds, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": 1}


def install():
    from diffusers import UNet2DModel
    from diffusers.models.unets.unet_2d import UNet2DOutput

    @functools.wraps(UNet2DModel.forward)
    def forward(self, sample, *args, **kwargs):
        time.sleep(float(os.environ["SLEEPER_SECONDS"]))
        return UNet2DOutput(sample * 0.5)

    UNet2DModel.forward = forward


def add_to(site, scratch):
    """Save the pipeline, and add it to a farm as "sleeper". Returns its folder."""
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = UNet2DModel(sample_size=16, layers_per_block=1, norm_num_groups=4, **blocks)
    folder = str(scratch / "sleeper")
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(folder)
    site.add_model("sleeper", folder)
    return folder
