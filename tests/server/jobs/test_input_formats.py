"""A file of the wrong kind is refused at submission, and every format that a worker reads gets through."""

import io
import random

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from farm.server.storage import formats
from farm.spec.errors import InvalidRequest
from farm_worker.media.pictures import encode_picture
from tests.support.media import brightening, card, write_tone, write_video
from tests.support.small_files import PNG, data_url

TENSORS = safetensors.numpy.save({"latents": np.ones(4, np.float32)})
NO_PICTURES = {
    "empty": b"",
    "text": b"BMW, seen from the left.\n",
    "UTF-16 text": "Notes".encode("utf-16"),
    "SVG": b'<svg xmlns="http://www.w3.org/2000/svg"/>',
    "PDF": b"%PDF-1.7\n\x00\xff",
    "noise": random.Random(0).randbytes(5000),
    "tensors": TENSORS,
}


@pytest.mark.parametrize("kind", NO_PICTURES)
def test_what_is_no_picture_is_422_as_an_upload_and_as_a_data_url(api_only, kind):
    content = NO_PICTURES[kind]
    file_id = api_only.http.post("/v1/files", files={"file": content}).json()["id"]
    for source in (file_id, data_url(content)):
        reply = api_only.http.post("/v1/jobs", json={"prompt": "red", "inputs": {"image": source}})
        assert reply.status_code == 422
        assert reply.json()["error"]["param"] == "inputs.image"
    assert api_only.sql("SELECT FROM jobs") == []


@pytest.mark.parametrize(("name", "content"), [("video", b"#EXTM3U\n"), ("video", TENSORS), ("latents", PNG)])
def test_a_batch_is_refused_by_the_job_and_input_that_has_the_wrong_file(api_only, name, content):
    good = {"prompt": "red", "inputs": {"image": PNG, "latents": TENSORS}}
    with pytest.raises(InvalidRequest, match=rf"^jobs\.1\.inputs\.{name}: .* Give a"):
        api_only.client.submit_batch([good, {"prompt": "red", "inputs": {name: content}}])
    assert api_only.sql("SELECT FROM jobs") == []


def test_a_model_with_no_card_yet_refuses_only_what_no_model_takes(api_only):
    api_only.client.submit("red", model="sdxl", inputs={"image": TENSORS})
    with pytest.raises(InvalidRequest, match=r"^inputs\.image: It is text"):
        api_only.client.submit("red", model="sdxl", inputs={"image": b"notes"})


def test_a_file_whose_format_was_never_recorded_is_left_to_the_worker(api_only):
    file_id = api_only.client.upload(PNG)
    api_only.sql("UPDATE files SET format = NULL WHERE id = %(id)s RETURNING id", id=file_id)
    assert api_only.client.submit("red", inputs={"image": file_id}).status == "queued"


def is_taken(name, content):
    return formats.takes(card(), name, formats.format_of(io.BytesIO(content)))


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp", "avif", "tiff", "bmp", "gif"])
def test_every_kind_of_picture_is_taken(kind):
    assert is_taken("image", encode_picture(Image.new("RGB", (8, 8)), kind))


@pytest.mark.parametrize(
    ("container", "options"),
    [("mp4", {}), ("mov", {}), ("matroska", {}), ("avi", {}), ("mpegts", {}), ("mpegts", {"mpegts_m2ts_mode": "1"})],
)
def test_every_kind_of_video_is_taken(tmp_path, container, options):
    write_video(tmp_path / "video", brightening(1), container, options=options)
    assert is_taken("video", (tmp_path / "video").read_bytes())


@pytest.mark.parametrize(
    ("container", "codec"),
    [("wav", "pcm_s16le"), ("flac", "flac"), ("ogg", "flac"), ("adts", "aac"), ("aiff", "pcm_s16be"), ("ipod", "aac")],
)
def test_every_kind_of_sound_is_taken(tmp_path, container, codec):
    write_tone(tmp_path / "sound", container, codec)
    assert is_taken("audio", (tmp_path / "sound").read_bytes())
