"""Every kind of pipeline gets the same from the engine: exact results, stacking, a clean cancel, and resuming."""

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline, ModularPipeline
from PIL import Image

from farm_worker.calls.loop import Stopped
from farm_worker.media import sound
from tests.support import clips, tiny

PICTURE = {"width": 32, "height": 32}
VIDEO = PICTURE | {"num_frames": 9}
PHOTO = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)
MASK = np.repeat(np.uint8([0, 255]), 16 * 32 * 3).reshape(1, 32, 32, 3)
LARGE = np.tile(PHOTO, (1, 2, 2, 1))

# What to build; the request; its inputs; the class that plain diffusers would use, if not the model's own.
CASES = {
    "sd1.5": (tiny.stable_diffusion, PICTURE, {}, None),
    "sdxl": (tiny.sdxl, PICTURE, {}, None),
    "sdxl-img2img": (tiny.sdxl, {"params": {"strength": 0.99}}, {"image": PHOTO}, "StableDiffusionXLImg2ImgPipeline"),
    "sdxl-inpaint": (
        tiny.sdxl,
        PICTURE,
        {"image": PHOTO, "mask_image": MASK},
        "StableDiffusionXLInpaintPipeline",
    ),
    "sd3": (tiny.sd3, PICTURE, {}, None),
    "flux.1": (tiny.flux, PICTURE, {}, None),
    "flux.2": (tiny.flux2, PICTURE, {}, None),
    "flux.2-kv-cache": (tiny.flux2_kv, {"width": 64, "height": 64}, {"image": LARGE}, None),
    "qwen-image": (tiny.qwen_image, PICTURE, {}, None),
    "z-image": (tiny.z_image, PICTURE, {}, None),
    "wan": (tiny.wan, VIDEO, {}, None),
    "wan-i2v": (tiny.wan_i2v, VIDEO, {"image": PHOTO, "last_image": PHOTO[:, ::-1]}, None),
    "wan-two-experts": (tiny.wan_two_experts, VIDEO, {}, None),
    "wan-vace": (tiny.vace, VIDEO, {}, None),
    "wan-modular": (tiny.modular_wan, VIDEO, {}, None),
    "ltx": (tiny.ltx, VIDEO | {"width": 64}, {}, None),
    "cogvideox": (tiny.cogvideox, VIDEO, {}, None),
    "hunyuan-video": (tiny.hunyuan_video, VIDEO, {}, None),
    "skyreels-v2": (tiny.skyreels, VIDEO, {}, None),
    "stable-audio": (tiny.stable_audio, {"seconds": 1.5}, {}, None),
}
NEVER_STACKED = {"z-image": "it takes each row as an item of a list", "flux.2-kv-cache": "each job has its own cache"}
RESTARTING = {"flux.2-kv-cache"}


def plain(pipeline, inputs, seed, params=None, seconds=None, **call):
    """What diffusers itself gives, in steps of 1/255 of the range."""
    call |= {name: Image.fromarray(pixels[0]) for name, pixels in inputs.items()} | (params or {})
    torch.manual_seed(seed)
    call["generator"] = torch.Generator().manual_seed(seed)
    if seconds:
        return pipeline(**call, audio_end_in_s=seconds).audios[0].numpy() * 255
    result = pipeline(**call, output_type="pil")
    result = result.values if isinstance(pipeline, ModularPipeline) else result
    return np.stack(result["images"] if "images" in result else (result.get("frames") or result["videos"])[0])


def result(take):
    if not take.engine_harness.card.sound:
        return take.frames().astype(int)
    return sound.decode(take.file(), 512, 10**6) * 255


def stock(folder, sibling):
    if (folder / "modular_model_index.json").exists():
        pipeline = ModularPipeline.from_pretrained(str(folder))
        pipeline.load_components()
        return pipeline
    import diffusers

    return (getattr(diffusers, sibling) if sibling else DiffusionPipeline).from_pretrained(folder)


@pytest.mark.parametrize("case", CASES)
def test_a_pipeline_conforms(studio_of, case):
    build, request, inputs, sibling = CASES[case]
    engine_harness, folder = studio_of(build)
    colours = list(clips.COLOURS)[:3]
    jobs = [
        {"prompt": f"a {c} circle", "num_inference_steps": 4 + i, "seed": i, **request} for i, c in enumerate(colours)
    ]
    pipeline = stock(folder, sibling)
    wanted = [plain(pipeline, inputs, **job) for job in jobs]
    if engine_harness.card.sound:
        wanted = [samples.clip(-255, 255) for samples in wanted]
    exactly = 255 / 2**15 if engine_harness.card.sound else 0  # a WAV has 16 bits
    assert np.abs(wanted[0].astype(float) - wanted[1]).max() > 2, "the jobs should differ"

    cancelled = engine_harness.start(**jobs[2] | {"num_inference_steps": 20}, inputs=inputs)
    stacked = [engine_harness.start(**job, inputs=inputs) for job in jobs]
    engine_harness.run_until(lambda: cancelled.task.computed == 2)
    assert isinstance(cancelled.stop(), Stopped)
    assert cancelled.task.computed == 2
    exact = [engine_harness.start(**job, inputs=inputs, quality="exact") for job in jobs]

    for alone, together, expected in zip(exact, stacked, wanted, strict=True):
        assert np.abs(result(alone) - expected).max() <= exactly
        assert np.abs(result(together) - expected).max() <= 1
        assert (alone.task.max_batch, together.task.max_batch > 1) == (1, case not in NEVER_STACKED)

    resumed = engine_harness.start(exact[2].chunks()[:-2], **jobs[2], inputs=inputs, quality="exact")
    assert np.abs(result(resumed) - wanted[2]).max() <= exactly
    assert engine_harness.card.abilities.resumes == (case not in RESTARTING)
    assert resumed.task.computed == (exact[2].task.computed if case in RESTARTING else 2)
