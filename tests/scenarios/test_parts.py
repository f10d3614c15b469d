"""One job on two real workers."""

from tests.support.harness import until

TAKES = {"prompt": "a red circle moving left", "n": 4, "seed": 3, "num_inference_steps": 6, "quality": "exact"}


def hashes(job):
    assert job.status == "succeeded", (job.error, job.attempts)
    return [output.sha256 for output in job.outputs]


def test_two_workers_share_a_job_and_a_killed_ones_part_is_redone_alone(site, farm, receiver):
    on_one_worker = farm.client.submit(**TAKES, gpus=1)
    site.start("worker-1", "worker-2", "api", "keeper")
    until(lambda: site.worker("worker-1")["models"] and site.worker("worker-2")["models"])
    job = site.client.submit(**TAKES, webhook={"url": receiver.url})
    until(lambda: len({attempt.worker for attempt in site.client.get(job).attempts if not attempt.outcome}) == 2)
    site.kill("worker-1")

    done = site.client.wait(job)

    assert hashes(done) == hashes(farm.client.wait(on_one_worker))
    lost = [attempt.part for attempt in done.attempts if attempt.outcome == "lost"]
    [last] = [attempt for attempt in done.attempts if attempt.outcome == "succeeded"]
    assert lost
    assert sorted(attempt.part for attempt in (*done.finished_parts, last)) == [0, 1, 2, 3]
    assert done.metrics.max_gpus == 2
    assert done.metrics.computed_calls + done.metrics.replayed_calls == 4 * 12
    assert done.gpu_seconds >= done.metrics.gpu_seconds - 0.001
    assert (done.progress.step, done.progress.total_steps) == (24, 24)
    assert [event["type"] for event in until(receiver.events)] == ["job.succeeded"]
