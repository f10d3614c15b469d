"""One job's calls on two real workers, one of which leaves, freezes and dies."""

from farm.spec.job import Metrics
from tests.support.harness import until

NAMES = {"worker-1", "worker-2"}
CLIP = {"prompt": "a red circle moving left", "seed": 3, "num_frames": 5, "quality": "exact"}


def metrics_of(site, job):
    return site.client.get(job).metrics or Metrics()


def test_a_helper_comes_and_goes_at_no_cost_to_the_job(site):
    site.start(*NAMES, "api", split_seconds=0, lease_seconds=60)
    until(lambda: all(site.worker(name)["models"] for name in NAMES))
    leaves_for_its_own_job_and_comes_back_from_a_freeze(site)
    changes_no_bit_of_the_result_even_by_dying(site)


def leaves_for_its_own_job_and_comes_back_from_a_freeze(site):
    long_job = site.client.submit(**CLIP, num_inference_steps=1000)
    [helper] = NAMES - {site.holder(long_job)}

    def wait_for_help():
        spent = metrics_of(site, long_job).helper_seconds
        until(lambda: (now := metrics_of(site, long_job)).helpers and now.helper_seconds > spent)

    wait_for_help()
    until(lambda: site.worker(helper)["helping"] == long_job.id)
    assert site.holder(site.client.generate(**CLIP, num_inference_steps=1)) == helper
    wait_for_help()
    with site.frozen(helper):
        until(lambda: not metrics_of(site, long_job).helpers)
    wait_for_help()

    assert [attempt.outcome for attempt in site.client.cancel(long_job).attempts] == ["canceled"]
    until(lambda: all(site.worker(name)["state"] == "idle" and not site.worker(name)["helping"] for name in NAMES))


def changes_no_bit_of_the_result_even_by_dying(site):
    alone = site.client.generate(**CLIP, num_inference_steps=30, gpus=1)
    job = site.client.submit(**CLIP, num_inference_steps=30)
    [helper] = NAMES - {site.holder(job)}
    until(lambda: metrics_of(site, job).max_gpus == 2)
    site.kill(helper)
    done = site.client.wait(job)

    assert [attempt.outcome for attempt in done.attempts] == ["succeeded"]
    assert done.outputs[0].sha256 == alone.outputs[0].sha256
    assert done.gpu_seconds > done.metrics.helper_seconds > 0
    assert (alone.metrics.max_gpus, alone.metrics.helper_seconds) == (1, 0)
