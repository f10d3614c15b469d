"""Jobs that take the output of jobs that have not finished."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from farm.server.jobs import artifacts, transitions
from farm.spec.errors import InvalidRequest
from farm.spec.job import Failure, Metrics
from tests.support.fake_worker import FakeWorker
from tests.support.harness import until

BROKEN = Failure(code="render_failed", message="The solver blew up.")


@pytest.fixture
def fake_worker(api_only):
    return FakeWorker(api_only)


def submit_after(api_only, source):
    return api_only.client.submit("red", inputs={"video": source})


def test_a_job_waits_for_its_input_and_keeps_it_though_the_source_is_then_deleted(api_only, fake_worker):
    source = fake_worker.submit()
    sequel = submit_after(api_only, source)
    assert sequel.status == "queued"
    assert sequel.queue_position is None
    assert source in sequel.waiting

    lease = fake_worker.claim()
    assert fake_worker.claim() is None
    assert api_only.client.request("GET", "/v1/queue")["blocked"] == 1

    output_key = fake_worker.finish(lease)
    api_only.client.delete(source)
    assert fake_worker.claim().job_id == sequel.id
    [kept] = fake_worker.do(artifacts.of, sequel.id, ["input"])
    assert kept.key == output_key
    assert kept.facts == {"name": "video"}


@pytest.mark.parametrize(
    ("end", "stages", "cause"),
    [
        ("fail", 250, "failed (render_failed): The solver blew up."),
        ("cancel", 2, "was canceled or deleted."),
        ("delete", 2, "was canceled or deleted."),
    ],
)
def test_a_source_that_ends_badly_fails_the_whole_chain_with_its_cause(api_only, fake_worker, end, stages, cause):
    chain = [fake_worker.submit()]
    for _ in range(stages):
        chain.append(fake_worker.submit(inputs={"video": chain[-1]}))
    if end == "fail":
        fake_worker.do(transitions.fail, fake_worker.claim(), BROKEN)
    elif end == "cancel":
        api_only.client.cancel(chain[0])
    else:
        api_only.client.delete(chain[0])
    while fake_worker.do(transitions.advance_stages):  # the keeper's part
        pass

    rows = api_only.sql("SELECT error FROM jobs WHERE id = ANY(%(ids)s)", ids=chain[1:])
    error = {"code": "upstream_failed", "message": f"It depends on {chain[0]}, which {cause}"}
    assert [row["error"] for row in rows] == [error] * stages
    with pytest.raises(InvalidRequest, match="Retry it first"):
        submit_after(api_only, chain[1])


def test_a_source_that_finishes_during_the_submission_is_not_missed(api_only, fake_worker):
    source = fake_worker.submit()
    lease = fake_worker.claim()
    output = fake_worker.upload(lease, "output")
    with ThreadPoolExecutor() as pool:
        with api_only.db.begin() as tx:
            transitions.succeed(tx, lease, [output], Metrics())
            sequel = pool.submit(submit_after, api_only, source)
            until(lambda: api_only.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        assert sequel.result().queue_position == 1


def test_sources_that_finish_at_the_same_moment_release_the_job_once(api_only, fake_worker):
    image = fake_worker.submit(model="sdxl")
    mask = fake_worker.submit(model="sdxl")
    needs_both = fake_worker.submit(model="sdxl", inputs={"image": image, "mask_image": mask})
    together = threading.Barrier(2)

    def finish(lease):
        with api_only.db.begin() as tx:
            transitions.succeed(tx, lease, [fake_worker.upload(lease, "output")], Metrics())
            together.wait(10)

    with ThreadPoolExecutor() as pool:
        list(pool.map(finish, [fake_worker.claim(model="sdxl") for _ in range(2)]))
    fake_worker.do(transitions.advance_stages)
    assert fake_worker.claim(model="sdxl").job_id == needs_both
    assert len(fake_worker.do(artifacts.of, needs_both, ["input"])) == 2


def test_retrying_a_stage_follows_the_retry_of_its_source(api_only, fake_worker):
    source = fake_worker.submit()
    sequel = submit_after(api_only, source)
    api_only.client.cancel(source)
    with pytest.raises(InvalidRequest, match="Retry it first"):
        api_only.client.retry(sequel)
    new_source = api_only.client.retry(source)
    assert api_only.client.retry(sequel).request["inputs"] == {"video": new_source.id}
    fake_worker.finish()
    assert fake_worker.claim()


def test_a_source_and_its_stage_may_run_out_of_time_together(api_only, fake_worker):
    source = fake_worker.submit(deadline_seconds=0.001)
    sequel = fake_worker.submit(inputs={"video": source}, deadline_seconds=0.001)
    until(lambda: api_only.sql("SELECT bool_and(deadline_at < now()) AS late FROM jobs")[0]["late"])
    fake_worker.do(transitions.fail_overdue)
    assert [api_only.client.get(job).error.code for job in (source, sequel)] == ["deadline_exceeded"] * 2
