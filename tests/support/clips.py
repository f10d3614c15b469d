"""Reads outputs back into frames, and says what a demo clip shows."""

import io
import zipfile
from functools import cache

import av
import httpx2
import numpy as np
from PIL import Image

COLOURS = {
    "red": (235, 38, 38),
    "green": (38, 209, 51),
    "blue": (46, 77, 242),
    "yellow": (242, 224, 38),
    "purple": (179, 51, 224),
    "white": (237, 237, 237),
}
DEMO_SIDE = 128
DEMO_CALL = {"width": 128, "height": 128, "num_frames": 17, "num_inference_steps": 12, "guidance_scale": 1.5}


def decode(content):
    """Frames by height by width by RGB, from a zip, a picture or a video."""
    if content[:2] == b"PK":
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            names = [name for name in archive.namelist() if name.endswith(".png")]
            return np.stack([Image.open(archive.open(name)) for name in names])
    if content[1:4] == b"PNG":
        return np.stack([Image.open(io.BytesIO(content))])
    with av.open(io.BytesIO(content)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def frames_of(job, index=0):
    assert job.status == "succeeded", (job.error, job.attempts)
    return decode(httpx2.get(job.outputs[index].url).raise_for_status().content)


@cache
def pipeline(source):
    from diffusers import DiffusionPipeline

    loaded = DiffusionPipeline.from_pretrained(source, use_safetensors=True)
    loaded.set_progress_bar_config(disable=True)
    return loaded


def plain(source, seed, **arguments):
    """What diffusers itself gives, as frames by height by width by RGB."""
    import torch

    stock = pipeline(str(source))  # before seeding, since loading draws from the global generator
    torch.manual_seed(seed)
    result = stock(**arguments, generator=torch.Generator().manual_seed(seed), output_type="pil")
    return np.stack(result.frames[0] if "frames" in result else result.images)


def shape_mask(frames):
    return frames.max(-1) > 130


def shape_colour(frames):
    return np.median(frames[shape_mask(frames)], 0)


def shape(frame):
    """Name the shape in a frame, by how much of its bounding box it fills."""
    rows, columns = np.nonzero(shape_mask(frame))
    fill = len(rows) / ((np.ptp(rows) + 1) * (np.ptp(columns) + 1))
    if fill < 0.66:
        return "triangle"
    return "circle" if fill < 0.87 else "square"


def positions(frames):
    """The shape's centre in each frame, followed round the edges."""
    mask = shape_mask(frames)
    # The picture wraps, so each coordinate is averaged as an angle on a circle.
    circle = np.exp(2j * np.pi * np.arange(DEMO_SIDE) / DEMO_SIDE)
    angles = np.angle([mask.sum(1) @ circle, mask.sum(2) @ circle])
    return np.unwrap(angles).T * DEMO_SIDE / (2 * np.pi)


def meaning(frames):
    """The colour of a demo clip's shape, and the direction in which it moves."""
    colour = min(COLOURS, key=lambda name: np.abs(shape_colour(frames) - COLOURS[name]).sum())
    x, y = np.diff(positions(frames), axis=0).mean(0)
    if max(abs(x), abs(y)) < 0.5:
        return colour, "still"
    if abs(x) > abs(y):
        return colour, "right" if x > 0 else "left"
    return colour, "down" if y > 0 else "up"
