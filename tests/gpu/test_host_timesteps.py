"""DDIM's and PNDM's steps are queued on the GPU without waiting for it."""

import diffusers
import pytest
import torch

from farm_worker.runners.diffusers.host_timesteps import read_on_host


def denoised(scheduler, on_waiting):
    scheduler.set_timesteps(8, device="cuda")
    sample = torch.linspace(-1, 1, 16, device="cuda").view(1, 1, 4, 4)
    torch.cuda.set_sync_debug_mode(on_waiting)
    try:
        for timestep in scheduler.timesteps:
            sample = scheduler.step(sample.sin(), timestep, sample).prev_sample
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sample


@pytest.mark.parametrize("kind", [diffusers.DDIMScheduler, diffusers.PNDMScheduler])
def test_no_step_waits_for_the_gpu(kind):
    with pytest.raises(RuntimeError, match="synchronizing"):
        denoised(kind(), on_waiting="error")
    scheduler = kind()
    read_on_host(scheduler)
    assert torch.equal(denoised(scheduler, on_waiting="error"), denoised(kind(), on_waiting="default"))
