"""Why a job was slow, on a real worker: its timeline, and one id from the API's log to its webhook."""

import pytest

from tests.support.harness import until

LONG = {"num_inference_steps": 1000, "seconds": 60}


def phases_of(farm, job):
    return [span.phase for span in farm.client.timeline(job).spans]


def test_a_job_is_traced_from_its_request_to_its_webhook_and_all_its_time_is_accounted_for(farm, receiver):
    [worker] = farm.client.workers()
    farm.client.unload(worker.id, "demo")
    job = farm.client.generate("red", webhook={"url": receiver.url}, request_id="order-0042")

    until(lambda: receiver.posts)
    assert receiver.posts[0][0]["X-Request-Id"] == receiver.events()[0]["data"]["request_id"] == "order-0042"
    lines = [("api", "accepted"), ("worker", "attempt_started"), ("worker", "attempt_ended")]
    for process, event in [*lines, ("keeper", "webhook_delivered")]:
        until(lambda: "order-0042" in [line["request_id"] for line in farm.logged(process, event)])  # noqa: B023

    timeline = farm.client.timeline(job)
    assert sum(timeline.totals.values()) == pytest.approx((job.finished_at - job.created_at).total_seconds(), abs=0.002)
    work = [phase for phase in phases_of(farm, job) if phase not in ("queued", "paused")]
    assert work == ["loading", "preparing", "rendering", "publishing"]


def test_a_job_that_gives_way_shows_as_paused_while_it_runs_and_after_it_is_canceled(farm):
    patient = farm.client.submit("red", **LONG)
    until(lambda: "rendering" in phases_of(farm, patient))
    urgent = farm.client.submit("blue", priority=5, num_inference_steps=1000, num_frames=9)
    until(lambda: phases_of(farm, patient)[-2:] == ["rendering", "paused"])
    for job in (patient, urgent):
        farm.client.cancel(job)
    assert "paused" in phases_of(farm, patient)
