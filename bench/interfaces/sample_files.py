"""The files that features are timed with."""

import json
import os

import av
from PIL import Image

MIB = 2**20


def photo(folder, megapixels):
    path = folder / "photo.jpg"
    side = round((megapixels * 1e6) ** 0.5)
    Image.effect_noise((1000, 1000), 60).resize((side, side)).convert("RGB").save(path)
    return path


def video_720p(folder, seconds):
    path = folder / "video.mp4"
    picture = Image.effect_noise((160, 90), 60).resize((1280, 720)).convert("RGB")
    frame = av.VideoFrame.from_image(picture)
    with av.open(path, "w") as output:
        stream = output.add_stream("libx264", 24, {"preset": "ultrafast"}, width=1280, height=720)
        for number in range(24 * seconds):
            frame.pts = number
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return path


def new_lora(folder, mebibytes):
    """Unlike any before it, so that none of its pieces is stored yet."""
    path = folder / "lora.safetensors"
    size = mebibytes * MIB
    tensor = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = json.dumps({"a.lora_A.weight": tensor}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + os.urandom(MIB) * mebibytes)
    return path
