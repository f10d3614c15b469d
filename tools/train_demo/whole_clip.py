"""Wan's VAE applied to a whole clip at once.

The stock model walks a clip four frames at a time, through a cache, and clamps its output. This computes the same
function with a fifth of the kernels, and leaves a pixel that overshoots its gradient.
"""

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResample, patchify


def skip_chunking(vae):
    """Called without a cache, the stock resamplers leave time alone.

    Add that part back, for good.
    """
    for module in vae.modules():
        if isinstance(module, WanResample) and module.mode == "downsample3d":
            module.register_forward_hook(halve_time)
        elif isinstance(module, WanResample) and module.mode == "upsample3d":
            module.register_forward_pre_hook(double_time)


def halve_time(module, inputs, clip):
    return torch.cat([clip[:, :, :1], module.time_conv(clip)], 2)


def double_time(module, inputs):
    (clip,) = inputs
    pairs = torch.stack(module.time_conv(clip[:, :, 1:]).chunk(2, 1), 3)
    return torch.cat([clip[:, :, :1], pairs.flatten(2, 3)], 2)


def encode(vae, video):
    """The latents' mean and log variance."""
    return vae.quant_conv(vae.encoder(patchify(video, vae.config.patch_size))).float().chunk(2, 1)


def decode(vae, latents):
    """The clip, still in patches."""
    return vae.decoder(vae.post_quant_conv(latents)).float()
