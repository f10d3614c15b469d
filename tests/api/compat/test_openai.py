"""The unmodified `openai` package, against a whole farm."""

import base64
import io

import httpx2
import numpy as np
import openai
import pytest
from PIL import Image

from tests.support import clips, tiny

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API:DeprecationWarning")


@pytest.fixture
def client(farm):
    """For an account of its own, so that its lists hold only what the test made."""
    name = f"openai-{len(farm.sql('SELECT id FROM accounts'))}"
    with openai.OpenAI(
        base_url=f"{farm.url}/v1", api_key=farm.http.post("/v1/keys", json={"name": name}).json()["key"]
    ) as made:
        yield made


def picture(image):
    return Image.open(io.BytesIO(base64.b64decode(image.b64_json) if image.b64_json else httpx2.get(image.url).content))


def png(pixels):
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "png")
    return content.getvalue()


def test_it_creates_polls_lists_downloads_and_deletes_a_video(client):
    assert "demo" in [model.id for model in client.models.list()]
    made = client.videos.create(prompt="a red circle moving left", seconds="2", size="128x128", extra_body={"seed": 1})
    assert made.object == "video"
    assert made.model == "demo"
    assert made.seconds == "2"
    assert made.size == "128x128"
    done = client.videos.poll(made.id, poll_interval_ms=50)
    assert done.status == "completed"
    assert done.progress == 100
    assert done.error is None
    assert done.completed_at >= done.created_at == made.created_at
    frames = clips.decode(client.videos.download_content(made.id).content)
    assert len(frames) == 16
    assert clips.meaning(frames) == ("red", "left")
    thumbnail = client.videos.download_content(made.id, variant="thumbnail").content
    assert Image.open(io.BytesIO(thumbnail)).size == (128, 128)

    second = client.videos.create_and_poll(
        prompt="a red circle moving up", input_reference=("last.png", png(frames[-1])), poll_interval_ms=50
    )
    opening = clips.decode(client.videos.download_content(second.id).content)[0]
    assert np.abs(opening.astype(int) - frames[-1]).mean() < 3
    assert [video.id for video in client.videos.list(limit=1)] == [second.id, made.id]
    assert [video.id for video in client.videos.list(limit=1, order="asc")] == [made.id, second.id]

    assert client.videos.delete(made.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.videos.retrieve(made.id)
    assert [video.id for video in client.videos.list()] == [second.id]


def test_a_video_model_gives_a_picture_too(client):
    (image,) = client.images.generate(prompt="a blue square moving up", extra_body={"seed": 3}).data
    assert picture(image).format == "PNG"
    assert clips.shape_colour(np.asarray(picture(image))[None]).argmax() == 2


def test_it_generates_and_edits_pictures(farm, client, tmp_path):
    farm.add_model("painter", tiny.saved(tiny.stable_diffusion, tmp_path / "sd"), defaults={"num_inference_steps": 4})
    asked = {"model": "painter", "prompt": "red", "size": "32x48", "extra_body": {"seed": 5, "quality": "exact"}}
    reply = client.images.generate(**asked, n=2)
    first, second = (np.asarray(picture(image)) for image in reply.data)
    native = farm.client.wait(farm.client.submit("red", model="painter", width=32, height=48, seed=6, quality="exact"))
    assert np.array_equal(second, Image.open(io.BytesIO(httpx2.get(native.outputs[0].url).content)))
    assert reply.size == "32x48"
    assert first.shape == (48, 32, 3)
    assert not np.array_equal(first, second)
    linked = client.images.generate(**asked, response_format="url", output_format="webp").data[0]
    assert picture(linked).format == "WEBP"
    assert list(client.videos.list()) == []

    dark, light = (np.full((48, 32, 3), level, np.uint8) for level in (0, 255))
    edits = [client.images.edit(**asked, image=[("in.png", png(given))]).data[0] for given in (dark, light, dark)]
    assert edits[0].b64_json == edits[2].b64_json != edits[1].b64_json
    holes = [np.dstack([light, np.full((48, 32), 255, np.uint8)]) for _ in range(2)]
    holes[0][:24, :, 3] = holes[1][24:, :, 3] = 0
    repainted = [client.images.edit(**asked, image=png(dark), mask=png(hole)).data[0].b64_json for hole in holes]
    assert len({edits[0].b64_json, *repainted}) == 3

    with pytest.raises(openai.UnprocessableEntityError, match=r"inputs\.image"):
        client.images.edit(**asked, image=("in.png", png(dark)[:50]))
    assert len(farm.sql("SELECT id FROM jobs WHERE model = 'painter' AND status = 'failed'")) == 1
