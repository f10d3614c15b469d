"""Weights and inputs on their way to a worker.

./run python -m bench.weights transfer    upload a checkpoint, upload it again, and fetch it as a worker does
./run python -m bench.weights inputs      read a large photo and a 4K clip for a 720p job
"""

import argparse
import json
import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import av
import psutil
from PIL import Image

from bench.rig import Servers, Site
from farm.models import registry
from farm.services import Services
from farm_worker.media import footage, pictures
from farm_worker.supervisor import weights

SIZE = (1280, 704)


@contextmanager
def timed(label):
    started = time.perf_counter()
    yield
    print(f"{label}: {time.perf_counter() - started:.3g} s")


def write_checkpoint(path, size):
    header = json.dumps({"weight": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines(os.urandom(2**20) for _ in range(size >> 20))


def transfer(scratch):
    with Servers(scratch / "servers") as servers, Site(servers) as site:
        site.start("api")
        services = Services.connect(site.settings)
        for megabytes in (16, 2048):
            write_checkpoint(path := scratch / "model.safetensors", megabytes << 20)
            for label in ("upload", "upload again"):
                with timed(f"{megabytes} MiB, {label}"):
                    site.client.upload_model("large", path)
            with site.db.begin() as tx:
                entry = registry.get(tx, "large")
            for label in ("fetch", "fetch again"):
                with timed(f"{megabytes} MiB, {label}"):
                    weights.fetch_model(services, entry)
        api = psutil.Process(site.process("api").pid).children()[0]
        print(f"the API's memory afterwards: {api.memory_info().rss >> 20} MiB")


def inputs(scratch):
    photo = Image.effect_noise((1000, 750), 60).resize((8000, 6000)).convert("RGB")
    for kind in ("jpeg", "png"):
        photo.save(path := scratch / "photo", kind, compress_level=1)
        with timed(f"48 megapixels, {kind}"):
            pictures.as_colour(pictures.open_picture(path, SIZE), SIZE)
    frame = av.VideoFrame.from_image(photo.crop((0, 0, 3840, 2160))).reformat(format="yuv420p10le")
    for label, transfer_curve in {"SDR": 1, "HDR": 18}.items():
        with av.open(path := scratch / "clip.mov", "w") as output:
            stream = output.add_stream("libx264", 30, {"preset": "ultrafast"}, width=3840, height=2160)
            stream.pix_fmt, stream.codec_context.color_trc = frame.format.name, transfer_curve
            for frame.pts in range(155):
                output.mux(stream.encode(frame))
            output.mux(stream.encode())
        with timed(f"121 frames of 4K, {label}"):
            for picture in footage.beginning(path, 121, 24, SIZE):
                pictures.as_colour(picture, SIZE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["transfer", "inputs"])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        {"transfer": transfer, "inputs": inputs}[parser.parse_args().what](Path(folder))
