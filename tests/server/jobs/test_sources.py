"""Inputs that name one output of a job, or an earlier member of their batch."""

import pytest

from farm.server.jobs import artifacts, transitions
from farm.spec.errors import InvalidRequest
from farm.spec.job import Metrics
from tests.support.command import said
from tests.support.fake_worker import FakeWorker


@pytest.fixture
def worker(api_only):
    return FakeWorker(api_only)


def input_key(worker, job):
    (artifact,) = worker.do(artifacts.of, job.id, ["input"])
    return artifact.key


def smoothing(source, **fields):
    return {"model": "smooth", "inputs": {"video": source}, **fields}


def test_a_numbered_output_is_handed_on_whether_or_not_its_job_has_ended(api_only, worker):
    client = api_only.client
    source, waiting = client.submit_batch([{"prompt": "red", "n": 3, "gpus": 1, "name": "a"}, smoothing("@a/2")]).jobs
    assert waiting.request["inputs"] == {"video": f"{source.id}/2"}
    lease = worker.claim()
    outputs = [worker.upload(lease, "output", part) for part in range(3)]
    worker.do(transitions.succeed, lease, outputs, Metrics())
    assert input_key(worker, waiting) == outputs[2].key
    assert input_key(worker, client.submit(**smoothing(f"{source.id}/1"))) == outputs[1].key
    with pytest.raises(InvalidRequest, match=r"^inputs\.video: .* from 0 to 2"):
        client.submit(**smoothing(f"{source.id}/3"))


@pytest.mark.parametrize(
    ("names", "source", "cause"),
    [
        (["shot"], "@shoot", "Did you mean 'shot'"),
        ([None], "@last", "No earlier job"),
        (["shot", "shot"], "@shot", "Several"),
        (["shot"], "@shot/1", "from 0 to 0"),
    ],
)
def test_a_name_must_be_that_of_one_earlier_member(api_only, names, source, cause):
    requests = [{"prompt": "red", "name": name} for name in names] + [smoothing(source, name="last")]
    with pytest.raises(InvalidRequest, match=rf"^jobs\.{len(names)}\.inputs\.video: .*{cause}"):
        api_only.client.submit_batch(requests)


def test_only_a_video_that_is_filtered_and_names_no_format_becomes_lossless(api_only):
    drawn = [{"name": "take/1"}, {"name": "b", "format": "mov"}, {"name": "c"}]
    takers = [smoothing("@take/1"), smoothing("@b"), {"prompt": "red", "inputs": {"video": "@c"}}]
    jobs = api_only.client.submit_batch([{"prompt": "red"} | fields for fields in drawn] + takers).jobs
    assert [job.request["format"] for job in jobs] == ["frames", "mov", "mp4", "mp4", "mp4", "mp4"]
    assert [job.request["inputs"]["video"] for job in jobs[3:]] == [job.id for job in jobs[:3]]


def test_a_batchs_retry_keeps_its_members_chained(api_only):
    client = api_only.client
    batch = client.submit_batch([{"prompt": "red", "n": 2, "name": "a"}, smoothing("@a/1")])
    client.cancel_batch(batch)
    source, taker = client.request("POST", f"/v1/batches/{batch.id}/retry")["jobs"]
    assert taker["request"]["inputs"] == {"video": f"{source['id']}/1"}


def test_a_shot_list_renders_a_row_again_when_it_or_its_source_changes(farm, tmp_path):
    def run(prompt, fps):
        rows = ["name,prompt,steps,model,video,fps", f"draft,{prompt},1,,,", f"final,,,smooth,@draft,{fps}"]
        (tmp_path / "shots.csv").write_text("\n".join(rows))
        return said(farm, "submit", tmp_path / "shots.csv", "-o", tmp_path / "out")

    def submitted(prompt, fps):
        draft, final = (farm.client.get(result["job"]) for result in run(prompt, fps))
        assert final.request["inputs"] == {"video": draft.id}
        assert final.outputs[0].fps == fps
        return draft.id, final.id

    first = submitted("red", 8)
    assert [result["status"] for result in run("red", 8)] == ["present", "present"]
    quicker = submitted("red", 16)
    assert quicker[0] == first[0]
    assert quicker[1] != first[1]
    assert set(submitted("blue", 16)).isdisjoint(quicker)
