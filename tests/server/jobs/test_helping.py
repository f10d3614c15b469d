"""What the farm counts, learns and foretells of jobs that idle workers help with."""

import pytest

from farm.server.fleet import workers
from farm.server.jobs import transitions
from farm.server.jobs.renewals import Renewal, renew
from farm.spec.admin import HeldModel, Worker
from farm.spec.job import Metrics, Progress
from tests.support.command import run
from tests.support.fake_worker import FakeWorker
from tests.support.visitor import signed_in

WARM = {"demo": HeldModel(place="device", load_seconds=1, memory_mb=1)}
HELPED = Metrics(gpu_seconds=130, helper_seconds=70, saved_seconds=40, max_gpus=2)
"""It lasted 60 s, and would have lasted 100 s alone."""


@pytest.fixture
def fake(api_only):
    api_only.sql("DELETE FROM timings RETURNING 1")
    return FakeWorker(api_only)


def report(fake, name, state="idle", **fields):
    worker = Worker(id=name, state=state, device="x", gpu_memory_mb=0, model="demo", notes=[], unfit={}, **fields)
    fake.do(workers.report, worker, {}, 60, 0)


def finish_helped_job(fake):
    job_id = fake.submit()
    lease = fake.claim()
    fake.do(transitions.succeed, lease, [fake.upload(lease, "output")], HELPED)
    return job_id


def test_a_helped_job_costs_all_its_gpus_time_and_teaches_what_one_would_take(api_only, fake):
    assert api_only.client.get(finish_helped_job(fake)).gpu_seconds == 130
    assert api_only.client.estimate("red").gpu_seconds == pytest.approx(100)


def test_an_estimate_counts_on_help_only_from_idle_workers_of_one_host(api_only, fake):
    finish_helped_job(fake)
    report(fake, "gpu-1-11-aaaa", models=WARM)
    report(fake, "gpu-2-12-bbbb", models=WARM)
    report(fake, "gpu-1-13-cccc")
    assert api_only.client.estimate("red").eta_seconds == 100
    report(fake, "gpu-1-13-cccc", models=WARM)
    assert api_only.client.estimate("red").eta_seconds == 60
    assert api_only.client.estimate("red", gpus=1).eta_seconds == 100


def test_a_helper_is_spare_capacity(api_only, fake):
    job_id = fake.submit()
    fake.claim(worker="owner")
    report(fake, "owner", state="rendering", jobs=[job_id])
    report(fake, "helper", helping=job_id)
    queue = api_only.client.request("GET", "/v1/queue")
    assert (queue["workers"], queue["helping_workers"], queue["wanted_workers"]) == (2, 1, 1)
    assert [worker.helping for worker in api_only.client.workers()] == [job_id, None]


def test_the_command_line_and_the_dashboard_say_whom_a_worker_helps(api_only, fake):
    report(fake, "a", helping="job_1")
    assert run(api_only, "workers", "list").stdout.splitlines()[1].split()[:2] == ["a", "helping"]
    with signed_in(api_only) as visitor:
        page = visitor.get("/workers").text
    assert "Helping with</dt><dd><code>job_1" in page
    assert ">Idle<" not in page


def test_max_gpus_counts_each_worker_once_among_parts_and_helpers(api_only, fake):
    job_id = fake.submit(n=2)
    first = fake.claim(worker="a")
    helped = Metrics(gpu_seconds=5, helper_seconds=2, helpers=["b"], max_gpus=2)
    fake.do(renew, [Renewal(first, Progress(), helped)], 60)
    second = fake.claim(worker="b")
    assert api_only.client.get(job_id).metrics.max_gpus == 2

    fake.do(renew, [Renewal(second, Progress(), helped.model_copy(update={"helpers": ["c"]}))], 60)
    job = api_only.client.get(job_id)
    assert (job.metrics.max_gpus, job.metrics.helper_seconds, job.gpu_seconds) == (3, 4, 10)
