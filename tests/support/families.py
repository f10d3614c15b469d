"""A tiny model of each family, with a request that it renders."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from farm_worker.media import sound
from tests.support import tiny

PICTURE = {"width": 32, "height": 32}
VIDEO = PICTURE | {"num_frames": 9}
PHOTO = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)
MASK = np.repeat(np.uint8([0, 255]), 16 * 32 * 3).reshape(1, 32, 32, 3)
LARGE = np.tile(PHOTO, (1, 2, 2, 1))


class Family(NamedTuple):
    build: Callable
    request: dict
    inputs: dict = {}
    sibling: str | None = None
    """The class that plain diffusers would use, if not the model's own."""


FAMILIES = {
    "sd1.5": Family(tiny.stable_diffusion, PICTURE),
    "sdxl": Family(tiny.sdxl, PICTURE),
    "sdxl-img2img": Family(
        tiny.sdxl,
        {"params": {"strength": 0.99}},
        {"image": PHOTO},
        "StableDiffusionXLImg2ImgPipeline",
    ),
    "sdxl-inpaint": Family(
        tiny.sdxl,
        PICTURE,
        {"image": PHOTO, "mask_image": MASK},
        "StableDiffusionXLInpaintPipeline",
    ),
    "sd3": Family(tiny.sd3, PICTURE),
    "flux.1": Family(tiny.flux, PICTURE),
    "flux.2": Family(tiny.flux2, PICTURE),
    "flux.2-kv-cache": Family(tiny.flux2_kv, {"width": 64, "height": 64}, {"image": LARGE}),
    "qwen-image": Family(tiny.qwen_image, PICTURE),
    "z-image": Family(tiny.z_image, PICTURE),
    "wan": Family(tiny.wan, VIDEO),
    "wan-i2v": Family(tiny.wan_i2v, VIDEO, {"image": PHOTO, "last_image": PHOTO[:, ::-1]}),
    "wan-two-experts": Family(tiny.wan_two_experts, VIDEO),
    "wan-vace": Family(tiny.vace, VIDEO),
    "wan-modular": Family(tiny.modular_wan, VIDEO),
    "ltx": Family(tiny.ltx, VIDEO | {"width": 64}),
    "cogvideox": Family(tiny.cogvideox, VIDEO),
    "hunyuan-video": Family(tiny.hunyuan_video, VIDEO),
    "skyreels-v2": Family(tiny.skyreels, VIDEO),
    "stable-audio": Family(tiny.stable_audio, {"seconds": 1.5}),
}


def values_of(take):
    """A job's frames or sound, in steps of 1/255 of the range."""
    if not take.harness.card.sound:
        return take.frames().astype(int)
    return sound.decode(take.file(), 512, 10**6) * 255
