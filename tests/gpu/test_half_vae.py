"""The VAE decodes in half precision, unless the job is `exact` or half precision overflows."""

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, AutoencoderKLWan

from farm.models.presets import DEMO_FOLDER
from tests.support import gpu, tiny
from tests.support.clips import DEMO_CALL

CLIP = DEMO_CALL | {"prompt": "a red circle moving left", "seed": 1}
PICTURE = {"prompt": "red", "seed": 1, "width": 64, "height": 64, "num_inference_steps": 2}


def precision(vae, latents, *rest):
    return vae.dtype, latents.dtype


def overflowing_flux():
    """Its decoder's first layer passes float16's largest number. The norms after it bring the values back."""
    pipeline = tiny.flux()
    pipeline.vae.decoder.conv_in.weight.data *= 1e5
    return pipeline


@pytest.mark.parametrize(
    ("quality", "dtype", "most_levels_off"), [("lossless", torch.float16, 4), ("exact", torch.float32, 0)]
)
def test_frames_are_decoded_in_the_precision_that_the_quality_allows(tmp_path, spy, quality, dtype, most_levels_off):
    wanted = gpu.plain_frames(gpu.load_plain(DEMO_FOLDER), **CLIP)
    with gpu.gpu_engine(DEMO_FOLDER, tmp_path) as engine:
        engine.render(**CLIP, quality=quality)  # the first is verified
        decodes = spy(AutoencoderKLWan, "decode", precision)
        assert np.abs(engine.render(**CLIP, quality=quality) - wanted).max() <= most_levels_off
        assert decodes == [(dtype, dtype)]
        assert engine.notes() == []


def test_a_vae_that_overflows_in_half_precision_decodes_in_its_own(tmp_path, spy):
    folder = tiny.saved(overflowing_flux, tmp_path / "model")
    wanted = gpu.plain_frames(gpu.load_plain(folder), **PICTURE)
    decodes = spy(AutoencoderKL, "decode", precision)
    with gpu.gpu_engine(folder, tmp_path / "work") as engine:
        assert np.abs(engine.render(**PICTURE) - wanted).max() <= 1
        assert (torch.float16, torch.float16) in decodes
        assert decodes[-1] == (torch.float32, torch.float32)
        assert any("not finite" in note for note in engine.notes())


def test_a_decode_that_runs_out_of_memory_is_tiled_and_the_next_is_whole(tmp_path, spy):
    folder = tiny.saved(tiny.stable_diffusion, tmp_path / "model")
    plain = gpu.load_plain(folder)
    whole = gpu.plain_frames(plain, **PICTURE)
    plain.vae.enable_tiling()
    tiled = gpu.plain_frames(plain, **PICTURE)
    assert np.abs(whole - tiled).mean() > 1
    is_short_of_memory = True

    def take_too_much_if_whole(decoder, latents, *rest):
        if is_short_of_memory and latents.shape[-1] > plain.vae.tile_latent_min_size:
            torch.empty(2**44, device=gpu.DEVICE)

    with gpu.gpu_engine(folder, tmp_path / "work") as engine:
        spy(type(plain.vae.decoder), "forward", take_too_much_if_whole)
        assert np.abs(engine.render(**PICTURE) - tiled).mean() < 0.5
        assert any("in tiles" in note for note in engine.notes())
        is_short_of_memory = False
        assert np.abs(engine.render(**PICTURE) - whole).mean() < 0.5
