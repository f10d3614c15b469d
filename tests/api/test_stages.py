"""Jobs that take the output of jobs that have not finished."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.rig import until
from farm.jobs import artifacts, transitions
from farm.spec.errors import InvalidRequest
from farm.spec.job import Failure, Metrics
from tests.support.clerk import Clerk

BROKEN = Failure(code="render_failed", message="The solver blew up.")


def after(desk, source):
    return desk.client.submit("red", inputs={"video": source})


def test_a_job_waits_for_its_input_and_keeps_it_though_the_source_is_then_deleted(desk):
    source = (clerk := Clerk(desk)).submit()
    sequel = after(desk, source)
    assert (sequel.status, sequel.queue_position, source in sequel.waiting) == ("queued", None, True)
    lease = clerk.claim()
    assert (clerk.claim(), desk.client.request("GET", "/v1/queue")["blocked"]) == (None, 1)
    output = clerk.finish(lease)
    desk.client.request("DELETE", f"/v1/jobs/{source}")
    assert clerk.claim().job_id == sequel.id
    assert [(a.key, a.facts) for a in clerk.do(artifacts.of, sequel.id, ["input"])] == [(output, {"name": "video"})]


@pytest.mark.parametrize("end", ["fail", "cancel", "delete"])
def test_a_source_that_ends_badly_fails_the_whole_chain_with_its_cause(desk, end):
    chain = [(clerk := Clerk(desk)).submit()]
    for _ in range(250 if end == "fail" else 2):
        chain.append(clerk.submit(inputs={"video": chain[-1]}))
    if end == "fail":
        clerk.do(transitions.fail, clerk.claim(), BROKEN)
    else:
        desk.http.request(
            *(["POST", f"/v1/jobs/{chain[0]}/cancel"] if end == "cancel" else ["DELETE", f"/v1/jobs/{chain[0]}"])
        )
    while clerk.do(transitions.advance_stages):  # the keeper's part
        pass
    cause = "failed (render_failed): The solver blew up." if end == "fail" else "was canceled or deleted."
    errors = [row["error"] for row in desk.sql("SELECT error FROM jobs WHERE id = ANY(%(ids)s)", ids=chain[1:])]
    assert errors == [{"code": "upstream_failed", "message": f"It depends on {chain[0]}, which {cause}"}] * len(
        chain[1:]
    )
    with pytest.raises(InvalidRequest, match="Retry it first"):
        after(desk, chain[1])


def test_a_source_that_finishes_during_the_submission_is_not_missed(desk):
    source = (clerk := Clerk(desk)).submit()
    output = clerk.upload(lease := clerk.claim(), "output")
    with ThreadPoolExecutor() as pool:
        with desk.db.begin() as tx:
            transitions.succeed(tx, lease, [output], Metrics())
            sequel = pool.submit(after, desk, source)
            until(lambda: desk.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        assert sequel.result().queue_position == 1


def test_sources_that_finish_at_the_same_moment_release_the_job_once(desk):
    clerk, together = Clerk(desk), threading.Barrier(2)
    sources = [clerk.submit(model="sdxl") for _ in range(2)]
    both = clerk.submit(model="sdxl", inputs=dict(zip(["image", "mask_image"], sources, strict=True)))

    def finish(lease):
        with desk.db.begin() as tx:
            transitions.succeed(tx, lease, [clerk.upload(lease, "output")], Metrics())
            together.wait(10)

    with ThreadPoolExecutor() as pool:
        list(pool.map(finish, [clerk.claim(model="sdxl") for _ in sources]))
    clerk.do(transitions.advance_stages)
    assert clerk.claim(model="sdxl").job_id == both
    assert len(clerk.do(artifacts.of, both, ["input"])) == 2


def test_retrying_a_stage_follows_the_retry_of_its_source(desk):
    source = (clerk := Clerk(desk)).submit()
    sequel = after(desk, source)
    desk.client.cancel(source)
    with pytest.raises(InvalidRequest, match="Retry it first"):
        desk.client.retry(sequel)
    again = desk.client.retry(source)
    assert desk.client.retry(sequel).request["inputs"] == {"video": again.id}
    clerk.finish()
    assert clerk.claim()


def test_a_source_and_its_stage_may_run_out_of_time_together(desk):
    source = (clerk := Clerk(desk)).submit(deadline_seconds=0.001)
    sequel = clerk.submit(inputs={"video": source}, deadline_seconds=0.001)
    until(lambda: desk.sql("SELECT bool_and(deadline_at < now()) AS late FROM jobs")[0]["late"])
    clerk.do(transitions.fail_overdue)
    assert [desk.client.get(job).error.code for job in (source, sequel)] == ["deadline_exceeded"] * 2
