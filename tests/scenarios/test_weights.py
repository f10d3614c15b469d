"""Uploaded weights, and every kind of input and output, through the whole farm and against plain diffusers."""

import io
import shutil
import wave

import diffusers
import httpx2
import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import tiny

CALL = {"prompt": "a red circle", "num_inference_steps": 5, "guidance_scale": 4}
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))


@pytest.fixture(scope="module")
def sdxl(farm, tmp_path_factory):
    """The folder of the model `private`. The worker can only get it from the bucket."""
    folder = tiny.saved(tiny.sdxl, tmp_path_factory.mktemp("private") / "uploaded")
    farm.client.upload_model("private", folder)
    return shutil.move(folder, folder.with_name("moved"))


def submit(farm, model="private", **fields):
    return farm.client.submit(**CALL, model=model, seed=1, quality="exact", **fields)


def fetch(url):
    return io.BytesIO(httpx2.get(url, trust_env=False).raise_for_status().content)


def output(farm, job):
    job = farm.client.wait(job)
    assert job.status == "succeeded", job.error
    return fetch(job.outputs[0].url)


def picture(farm, job):
    return np.asarray(Image.open(output(farm, job)))


def plain(pipeline, **arguments):
    return pipeline(**CALL, **arguments, generator=torch.Generator().manual_seed(1)).images[0]


def test_jobs_with_one_lora_another_and_none_each_equal_plain_diffusers(farm, sdxl, tmp_path):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(sdxl)
    wanted = {None: plain(pipeline)}
    for seed, name in enumerate(["ink", "oil"]):
        path = tiny.lora_file(tmp_path / f"{name}.safetensors", {"unet": pipeline.unet}, seed)
        farm.client.add_lora(name, path)
        pipeline.load_lora_weights(path, adapter_name=name)
        pipeline.set_adapters(name, 0.7)
        wanted[name] = plain(pipeline)
        pipeline.unload_lora_weights()
    assert len({image.tobytes() for image in wanted.values()}) == 3
    names = ["ink", None, "oil", "ink", None]
    jobs = [submit(farm, loras=[{"name": name, "scale": 0.7}] if name else []) for name in names]
    for name in ("ink", "oil"):
        farm.client.remove_lora(name)
    for name, job in zip(names, jobs, strict=True):
        assert np.array_equal(picture(farm, job), wanted[name])


def test_a_hole_erased_in_a_photo_is_repainted(farm, sdxl, tmp_path):
    hole = Image.new("L", PHOTO.size)
    hole.paste(255, (8, 4, 24, 20))
    PHOTO.save(tmp_path / "photo.png")
    Image.merge("RGBA", [*PHOTO.split(), hole.point(lambda value: 255 - value)]).save(tmp_path / "erased.png")
    job = submit(farm, inputs={"image": tmp_path / "photo.png", "mask_image": tmp_path / "erased.png"})
    pipeline = diffusers.StableDiffusionXLInpaintPipeline.from_pretrained(sdxl)
    assert np.array_equal(picture(farm, job), plain(pipeline, image=PHOTO, mask_image=hole))


def test_one_job_finishes_the_latents_of_another(farm, sdxl):
    base = submit(farm, format="latents", params={"denoising_end": 0.6})
    refined = submit(farm, inputs={"image": base}, params={"denoising_start": 0.6})
    latents = plain(diffusers.DiffusionPipeline.from_pretrained(sdxl), output_type="latent", denoising_end=0.6)
    refiner = diffusers.StableDiffusionXLImg2ImgPipeline.from_pretrained(sdxl)
    assert np.array_equal(picture(farm, refined), plain(refiner, image=latents[None], denoising_start=0.6))


def test_a_new_upload_replaces_the_weights_on_a_running_worker(farm, tmp_path):
    for seed in (1, 2):
        folder = tiny.saved(tiny.stable_diffusion, tmp_path / str(seed), seed)
        farm.client.upload_model("revised", folder)
        wanted = plain(diffusers.DiffusionPipeline.from_pretrained(folder))
        assert np.array_equal(picture(farm, submit(farm, "revised")), wanted)
    farm.client.remove_model("revised")


def test_sound_comes_as_a_wav_of_the_length_asked_for(farm, tmp_path):
    farm.add_model("hum", tiny.saved(tiny.stable_audio, tmp_path / "model"))
    with wave.open(output(farm, submit(farm, "hum", seconds=1.25, n=2))) as wav:
        assert wav.getnframes() == 1.25 * wav.getframerate()
        assert np.frombuffer(wav.readframes(10**6), np.int16).std() > 0


def test_a_preview_shows_while_the_job_renders(farm):
    job = farm.client.submit("a red circle moving left", num_inference_steps=60, previews=8)
    shown = next(now for now in farm.client.stream(job) if now.preview_url)
    preview = Image.open(fetch(shown.preview_url))
    farm.client.cancel(job)
    assert (shown.status, preview.format, preview.size) == ("running", "JPEG", (128, 128))
