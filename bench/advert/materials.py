"""Makes what a studio would bring: a storyboard, its key frames and music, and an upscaler."""

import wave
from dataclasses import dataclass

import numpy as np
import torch
import yaml
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from tests.support.clips import COLOURS, DEMO_SIDE

FPS = 32
SCALE = 2
GROUND = (26, 26, 26)
RADIUS = 20
SAMPLE_RATE = 44_100
CLICK_SECONDS_BEFORE_END = 0.25
CHANGED_SHOT = 4
"""Counted from 0."""


@dataclass(frozen=True)
class Shot:
    colour: str
    shape: str
    direction: str
    seconds: float
    key_frame: tuple[int, int] | None = None
    """Where its shape is in the picture that it starts from."""


SHOTS = [
    Shot("red", "circle", "left", 8, key_frame=(96, 40)),
    Shot("blue", "square", "up", 7),
    Shot("green", "triangle", "right", 7.5, key_frame=(32, 88)),
    Shot("yellow", "circle", "down", 6),
    Shot("purple", "square", "right", 8),
    Shot("white", "circle", "up", 7.5, key_frame=(64, 96)),
    Shot("red", "triangle", "down", 9),
    Shot("blue", "circle", "right", 7, key_frame=(30, 30)),
]


def draw(colour, shape, centre, side=DEMO_SIDE):
    """A shape in the style of `demo`, with soft edges."""
    zoom = 8
    x, y = (zoom * place for place in centre)
    radius = zoom * RADIUS
    picture = Image.new("RGB", (zoom * DEMO_SIDE,) * 2, GROUND)
    canvas = ImageDraw.Draw(picture)
    if shape == "circle":
        canvas.circle((x, y), radius, COLOURS[colour])
    else:
        canvas.regular_polygon((x, y, 1.25 * radius), 4 if shape == "square" else 3, fill=COLOURS[colour])
    return picture.resize((side, side), Image.Resampling.BOX)


def write_storyboard(folder, shots, steps):
    scenes = []
    for number, shot in enumerate(shots, 1):
        scene = {"prompt": f"a {shot.colour} {shot.shape} moving {shot.direction}", "seconds": shot.seconds}
        if shot.key_frame:
            scene["image"] = f"key-{number}.png"
            draw(shot.colour, shot.shape, shot.key_frame).save(folder / scene["image"])
        scenes.append(scene)
    _write_music(folder / "music.wav", sum(shot.seconds for shot in shots))
    film = {"model": "demo", "seed": 1, "steps": steps, "quality": "exact", "music": "music.wav"}
    story = film | {"smooth": FPS, "upscale": "twice", "shots": scenes}
    (folder / "story.yaml").write_text(yaml.safe_dump(story, sort_keys=False))


def _write_music(path, seconds):
    """Quiet notes that outlast the film, with one loud click just before its end."""
    times = np.arange(round((seconds + 2) * SAMPLE_RATE)) / SAMPLE_RATE
    pitches = 220 * 2 ** (np.array([0, 4, 7, 12])[(2 * times).astype(int) % 4] / 12)
    samples = 0.1 * np.sin(2 * np.pi * pitches * times)
    click = round((seconds - CLICK_SECONDS_BEFORE_END) * SAMPLE_RATE)
    samples[click - 10 : click + 11] = 0.9 * np.hanning(21)
    with wave.open(str(path), "wb") as music:
        music.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        music.writeframes((32767 * samples).astype("<i2").tobytes())


def train_upscaler(path, features=12, steps=150):
    """Fit a small network in Real-ESRGAN's Compact layout to such shapes. It takes a few seconds."""
    torch.manual_seed(0)
    pictures = [draw(shot.colour, shot.shape, (64, 64), SCALE * DEMO_SIDE).crop((64, 64, 192, 192)) for shot in SHOTS]
    large = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 255
    small = functional.avg_pool2d(large, SCALE)
    missing = large - functional.interpolate(small, scale_factor=SCALE)
    body = nn.Sequential(
        nn.Conv2d(3, features, 3, padding=1),
        nn.PReLU(features),
        nn.Conv2d(features, features, 3, padding=1),
        nn.PReLU(features),
        nn.Conv2d(features, 3 * SCALE**2, 3, padding=1),
    )
    optimizer = torch.optim.Adam(body.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        functional.mse_loss(functional.pixel_shuffle(body(small), SCALE), missing).backward()
        optimizer.step()
        schedule.step()
    save_file(body.state_dict(prefix="body."), path)
