"""`farm render --smooth` and `--upscale` submit a chain of jobs."""

import pytest

from farm.server.models import registry
from farm.spec.card import NewModel
from farm.spec.filters import filter_card
from tests.support import clips
from tests.support.command import run, said
from tests.support.small_files import MP4_HEAD, PNG


@pytest.fixture
def upscaler(api_only):
    with api_only.db.begin() as tx:
        registry.add(tx, NewModel(name="twice", source="/models/twice.safetensors"))
        registry.publish_card(tx, registry.get(tx, "twice"), filter_card("1", "Compact", scale=2))
    yield "twice"
    with api_only.db.begin() as tx:
        tx.run("DELETE FROM jobs")
        registry.remove(tx, "twice", None)


def chain_of(site, *arguments):
    """The requests of the job that the command prints and of those that it depends on, the first first."""
    requests = [said(site, "render", *arguments, "--no-wait")["request"]]
    while sources := [source for source in requests[0].get("inputs", {}).values() if source.startswith("job_")]:
        requests.insert(0, site.client.get(sources[0]).request)
    return requests


def test_a_render_is_drawn_smoothed_and_upscaled_with_no_lossy_file_between(api_only, upscaler):
    requests = chain_of(api_only, "red", "--smooth", 32, "--upscale", upscaler, "--crf", 12, "--priority", -1)
    assert [request["model"] for request in requests] == ["demo", "smooth", upscaler]
    assert [request["format"] for request in requests] == ["frames", "frames", "mp4"]
    assert [request["priority"] for request in requests] == [-1] * 3
    assert requests[1]["fps"] == 32
    assert requests[2]["crf"] == 12


def test_a_file_with_no_prompt_is_only_finished(api_only, upscaler, tmp_path):
    (tmp_path / "video").write_bytes(MP4_HEAD)
    (tmp_path / "picture").write_bytes(PNG)
    requests = chain_of(api_only, "--video", tmp_path / "video", "--smooth", 32, "--upscale", upscaler)
    assert [request["model"] for request in requests] == ["smooth", upscaler]
    (request,) = chain_of(api_only, "--video", tmp_path / "video", "--smooth", 32, "--source-cuts", "2,4.5")
    assert request["source_cuts"] == [2, 4.5]
    (request,) = chain_of(api_only, "--image", tmp_path / "picture", "--upscale", upscaler)
    assert request["format"] == "png"


@pytest.mark.parametrize("named", [0, 2])
def test_each_stage_reuses_its_like_whichever_stage_is_named(api_only, upscaler, named):
    arguments = ["red", "--smooth", 32, "--upscale", upscaler]
    last = api_only.client.get(said(api_only, "render", *arguments, "--no-wait")["id"])
    earlier = [job.id for job in api_only.client.get_batch(last.batch).jobs]
    assert [request["reuse"] for request in chain_of(api_only, *arguments, "--reuse", earlier[named])] == earlier
    assert chain_of(api_only, "red", "--reuse", earlier[named])[0]["reuse"] == earlier[0]


def test_a_refusal_names_the_field_as_for_one_job(api_only):
    assert "Error: width:" in run(api_only, "render", "red", "--smooth", 32, "--width", 7, code=None).stderr


def test_the_last_stage_is_what_is_saved(farm, tmp_path):
    run(farm, "render", "a red circle moving left", "--smooth", 16, "-o", tmp_path / "out.mp4")
    frames = clips.decode((tmp_path / "out.mp4").read_bytes())
    assert len(frames) == 34
    assert clips.meaning(frames) == ("red", "left")
