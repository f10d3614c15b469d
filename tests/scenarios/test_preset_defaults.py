"""Each preset, built tiny, renders through the whole farm with nothing but its own defaults."""

import io
from typing import NamedTuple

import av
import httpx2
import pytest
from PIL import Image

from tests.support.tiny.presets import OPTIONS, saved_preset


class Wanted(NamedTuple):
    size: tuple[int, int]
    steps: int
    guidance: float | None
    frames: int | None = None
    fps: int | None = None
    from_picture: bool = False
    rounded_size: tuple[int, int] | None = None
    """A size that is taken from a picture is a multiple of the model's, which for these tiny ones is 128."""


HD = (1280, 720)
SD = (832, 480)
SQUARE = (1024, 1024)
WANTED = {
    "wan2.2-5b": Wanted((1280, 704), 50, 5, frames=121, fps=24),
    "fastwan2.2-5b": Wanted((1280, 704), 3, 1, frames=121, fps=24),
    "wan2.1-1.3b": Wanted(SD, 50, 6, frames=81, fps=16),
    "wan2.1-vace-1.3b": Wanted(SD, 50, 5, frames=81, fps=16),
    "wan2.2-a14b": Wanted(HD, 40, 4, frames=81, fps=16),
    "wan2.2-a14b-i2v": Wanted(SD, 40, 3.5, frames=81, fps=16, from_picture=True, rounded_size=(768, 512)),
    "wan2.2-a14b-4step": Wanted(SD, 4, 1, frames=81, fps=16),
    "wan2.2-a14b-i2v-4step": Wanted(HD, 4, 1, frames=81, fps=16, from_picture=True, rounded_size=(1280, 640)),
    "ltx-2.5": Wanted((960, 544), 8, 1, frames=121, fps=24),
    "z-image-turbo": Wanted(SQUARE, 8, 0),
    "flux.1-dev": Wanted(SQUARE, 28, 3.5),
    "flux.1-schnell": Wanted(SQUARE, 4, None),
    "flux.2-klein-4b": Wanted(SQUARE, 4, 1, from_picture=True),
    "qwen-image": Wanted((1328, 1328), 50, None),
    "sdxl": Wanted(SQUARE, 30, 5),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_preset_renders_with_its_own_defaults(farm, tmp_path, name):
    wanted = WANTED[name]
    source, options = saved_preset(name, tmp_path, blank=True)
    farm.add_model(f"tiny-{name}", source, **options)
    inputs = {}
    if wanted.from_picture:
        inputs["image"] = tmp_path / "picture.png"
        Image.new("RGB", wanted.size, "teal").save(inputs["image"])

    job = farm.client.generate("a red circle", model=f"tiny-{name}", inputs=inputs)
    farm.client.request("DELETE", f"/v1/models/tiny-{name}")

    assert job.status == "succeeded", job.error
    assert job.request["num_inference_steps"] == wanted.steps
    assert job.request.get("guidance_scale") == wanted.guidance
    size = wanted.rounded_size or wanted.size
    content = io.BytesIO(httpx2.get(job.outputs[0].url).content)
    if wanted.frames is None:
        assert Image.open(content).size == size
        return
    with av.open(content) as container:
        [video] = container.streams.video
        assert (video.codec_context.width, video.codec_context.height) == size
        assert video.frames == wanted.frames
        assert video.average_rate == wanted.fps
        assert bool(container.streams.audio) == (name == "ltx-2.5")
