"""A scheduler that steps by a copy of its timesteps gives what the stock one gives."""

import copy
import inspect

import diffusers
import pytest
import torch

from farm_worker.runners.diffusers.host_timesteps import read_on_host

SCHEDULERS = {
    "ddim": diffusers.DDIMScheduler,
    "pndm": diffusers.PNDMScheduler,
    "plms": lambda: diffusers.PNDMScheduler(skip_prk_steps=True),
}
WAYS_TO_TAKE_TIMESTEPS = {
    "all": lambda timesteps: timesteps,
    "the later ones, as from a picture": lambda timesteps: timesteps[3:],
    "other values": lambda timesteps: timesteps // 2,
    "numbers": lambda timesteps: timesteps.tolist(),
}


def denoised(scheduler, take):
    scheduler.set_timesteps(8)
    scheduler = copy.deepcopy(scheduler)  # as pipelines that denoise view by view do
    sample = torch.linspace(-1, 1, 16).view(1, 1, 4, 4)
    for timestep in take(scheduler.timesteps):
        sample = scheduler.step(sample.sin(), timestep, sample).prev_sample
    return sample


@pytest.mark.parametrize("way", WAYS_TO_TAKE_TIMESTEPS)
@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_result_is_the_stock_one(name, way):
    scheduler = SCHEDULERS[name]()
    read_on_host(scheduler)
    take = WAYS_TO_TAKE_TIMESTEPS[way]
    assert torch.equal(denoised(scheduler, take), denoised(SCHEDULERS[name](), take))


def test_a_pipeline_still_sees_which_arguments_a_step_takes():
    scheduler = diffusers.DDIMScheduler()
    read_on_host(scheduler)
    assert inspect.signature(scheduler.step) == inspect.signature(diffusers.DDIMScheduler().step)
