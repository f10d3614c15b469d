"""Makes users' files, and passes files through the worker's reader and encoder with no engine."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image

from farm.models import presets
from farm.spec.card import Continuation, Sound
from farm.spec.plan import make_plan
from farm.spec.request import JobRequest
from farm_worker.media.inputs import InputReader
from farm_worker.media.outputs import Encoder
from farm_worker.workspace import Workspace

FPS = 8
SAMPLE_RATE = 16000
INPUT_KINDS = {"image": "image", "video": "video", "mask": "mask", "audio": "audio", "latents": "tensor"}
UPRIGHT = Image.fromarray(np.repeat(np.array([[40] * 32 + [200] * 32], np.uint8), 64, axis=0))
"""Dark on the left and light on the right, so that a turn or a stretch shows."""
WIDE = Image.fromarray(np.pad(UPRIGHT, [(0, 0), (32, 32)], constant_values=120))
"""Its middle is UPRIGHT."""


def card(history=1):
    """A model that takes every kind of input. With no history, it doesn't continue from frames."""
    demo = presets.demo_card()
    continuation = Continuation(style="video", history=history) if history else None
    motion = demo.motion.model_copy(update={"continuation": continuation, "min_frames": 1, "frame_step": 4, "fps": FPS})
    sound = Sound(sample_rate=SAMPLE_RATE, seconds=1, most_seconds=None)
    return demo.model_copy(update={"motion": motion, "input_kinds": INPUT_KINDS, "sound": sound})


def reader(folder, names, history=1, width=64, height=64, num_frames=1, check=lambda: None):
    inputs = dict.fromkeys(names, "file_1")
    request = JobRequest(prompt="a", width=width, height=height, num_frames=num_frames, inputs=inputs)
    model = card(history)
    return InputReader(request, make_plan(request, model), model, Workspace(folder), account=1, check=check)


def read(name, path, **options):
    """The array that the engine would be given for the file."""
    reader(path.parent, [name], **options).take(name, path)
    return np.load(Workspace(path.parent).decoded_input(name))


def difference_from_upright(frames):
    return np.abs(frames - np.asarray(UPRIGHT.convert("RGB"), int))


def write_video(path, frames, container="mp4", codec="libx264", rate=24, options=None, side=64, **codec_options):
    with av.open(path, "w", container, options=options) as output:
        stream = output.add_stream(codec, rate, codec_options, width=side, height=side)
        for pixels in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        output.mux(stream.encode())


def brightening(count):
    """Frames, each two levels lighter than the last."""
    return [np.full((64, 64, 3), 2 * index, np.uint8) for index in range(count)]


def write_tone(path, container="wav", codec="pcm_s16le", layout="mono", seconds=1, rate=44100):
    """A tone of 440 Hz."""
    one_second = np.sin(np.arange(rate) / rate * 2 * np.pi * 440).astype(np.float32) / 4
    with av.open(path, "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(
            np.tile(one_second, (stream.codec_context.channels, seconds)), "fltp", layout
        )
        frame.sample_rate = rate
        frame.time_base = Fraction(1, rate)
        frame.pts = 0
        output.mux([*stream.encode(frame), *stream.encode()])


def encoder(folder, file_format, **options):
    """For a job of three windows, or of one picture or one sound where the format can hold no more."""
    model = card()
    fields = {"width": 64, "height": 64, "num_frames": 2 * model.motion.window + 3, "fps": FPS}
    if file_format in ("png", "jpeg", "webp"):
        fields = {"width": 64, "height": 64}
    if file_format == "wav":
        fields = {"seconds": 0.5}
    if "fps" not in fields:
        model = model.model_copy(update={"motion": None})
    request = JobRequest(prompt="a", format=file_format, **fields)
    return Encoder(request, make_plan(request, model), Workspace(folder), **options)


def render(job, part):
    """Leave noise for a part of an encoder's job, as the engine leaves its frames and sound."""
    random = np.random.default_rng(part)
    frames = len(job.plan.window(part).fresh)
    if job.format != "wav":
        np.save(job.workspace.frames(part), random.integers(0, 256, (frames, 64, 64, 3), np.uint8))
    if job.format == "wav" or job.request.fps:
        samples = random.uniform(-1, 1, (1, frames * SAMPLE_RATE // FPS)).astype(np.float32)
        np.savez(job.workspace.sound(part), samples=samples, rate=SAMPLE_RATE)


def encode_all(job):
    for part in range(job.plan.total_windows):
        render(job, part)
        job.encode(part)
    return job
