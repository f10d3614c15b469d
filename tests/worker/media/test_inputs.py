"""What holds for inputs of every kind: bad files are refused, and none is decoded in the supervisor."""

import os
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from farm.spec.errors import InvalidRequest, LeaseLost
from farm_worker.media.decoders.pool import DecoderPool
from farm_worker.media.decoders.watcher import Limits
from farm_worker.workspace import Workspace
from tests.support.media import INPUT_KINDS, read, reader


def test_tensors_arrive_untouched(tmp_path, source):
    content = safetensors.numpy.save({"latents": np.ones((1, 4), np.float16)})
    source.write_bytes(content)
    reader(tmp_path, ["latents"]).take("latents", source)
    assert Workspace(tmp_path).tensors("latents").read_bytes() == content


@pytest.mark.parametrize("name", INPUT_KINDS)
@pytest.mark.parametrize("content", [b"", b"Some notes on the shot.\n" * 9], ids=["empty", "text"])
def test_a_file_of_another_kind_is_refused_by_name(source, name, content):
    source.write_bytes(content)
    with pytest.raises(InvalidRequest, match=f"^inputs.{name}: It is"):
        read(name, source)


def test_a_picture_takes_none_of_the_supervisors_memory(tmp_path, source):
    Image.new("RGB", (1024, 1024)).save(source, "png")
    inputs = reader(tmp_path, ["image"], width=1024, height=1024)
    tracemalloc.start()
    try:
        inputs.take("image", source)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**20


@pytest.mark.parametrize("name", ["image", "video", "mask", "audio"])
def test_reading_a_file_that_never_ends_stops_with_its_job(source, name):
    os.mkfifo(source)
    writers = []

    def cancel_once_it_is_open():
        try:
            writers.append(os.open(source, os.O_WRONLY | os.O_NONBLOCK))
        except OSError:  # nobody reads it yet
            return
        raise LeaseLost("The job was canceled.")

    with pytest.raises(LeaseLost):
        read(name, source, check=cancel_once_it_is_open)
    with pytest.raises(BrokenPipeError):
        os.write(writers[0], b"more")
    os.close(writers[0])


@pytest.mark.slow
def test_a_decoder_that_passes_a_limit_is_blamed_on_its_input(source, monkeypatch):
    pool = DecoderPool(Limits(seconds=0.1))
    monkeypatch.setattr("farm_worker.media.inputs.DECODERS", pool)
    os.mkfifo(source)
    with pytest.raises(InvalidRequest, match=r"^inputs.video: Reading it took longer than the limit of 0.1 s"):
        read("video", source)
    pool.close()
