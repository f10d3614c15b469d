"""Estimates, usage and budgets, with a test in the worker's and the keeper's parts."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from farm.server.jobs import artifacts, budgets, renewals
from farm.server.jobs.renewals import Renewal
from farm.spec.errors import InvalidRequest, OverBudget
from farm.spec.job import Metrics, Progress
from tests.support import small_files
from tests.support.command import run, said
from tests.support.customers import customer
from tests.support.fake_worker import FakeWorker

JOB_SECONDS = 10 / 3
TABLES = ("jobs", "files", "objects")


@pytest.fixture
def worker(api_only):
    """It has timed the demo's default job."""
    api_only.sql("DELETE FROM timings RETURNING model")
    fake = FakeWorker(api_only)
    fake.submit()
    fake.finish(gpu_seconds=JOB_SECONDS)
    yield fake
    api_only.sql("DELETE FROM timings RETURNING model")


def report(worker, lease, gpu_seconds, fraction, stage="denoising"):
    progress = Progress(fraction=fraction, stage=stage)
    worker.do(renewals.renew, [Renewal(lease, progress, Metrics(gpu_seconds=gpu_seconds))], 60)


def is_accepted(client):
    try:
        client.submit("red")
    except OverBudget:
        return False
    return True


def test_an_estimate_follows_the_request_and_stores_nothing(api_only, worker):
    before = [api_only.sql(f"SELECT count(*) FROM {table}") for table in TABLES]
    client = api_only.client
    assert client.estimate("red").gpu_seconds == pytest.approx(JOB_SECONDS)
    assert client.estimate("red", n=3, inputs={"image": small_files.PNG}).gpu_seconds == pytest.approx(3 * JOB_SECONDS)
    assert client.estimate("red", inputs={"image": small_files.data_url(small_files.PNG)}).gpu_seconds
    assert client.estimate("red", model="sdxl").gpu_seconds is None
    with pytest.raises(InvalidRequest, match="can't draw"):
        client.estimate("red", width=64)
    assert "about 3.3 GPU-seconds" in run(api_only, "render", "red", "--estimate").output
    assert [api_only.sql(f"SELECT count(*) FROM {table}") for table in TABLES] == before


def test_of_fifty_submissions_at_once_the_five_that_fit_are_accepted(api_only, worker):
    with customer(api_only, budget_gpu_seconds=round(5 * JOB_SECONDS, 2)) as client:
        with ThreadPoolExecutor(50) as pool:
            assert sum(pool.map(is_accepted, [client] * 50)) == 5
        for _ in range(5):
            worker.finish(gpu_seconds=JOB_SECONDS)
        account = api_only.client.account(client.name)
        assert account.used_gpu_seconds == pytest.approx(account.budget_gpu_seconds, rel=0.001)
        assert not is_accepted(client)


def test_a_budget_counts_jobs_that_wait_for_other_jobs(api_only, worker):
    with customer(api_only, budget_gpu_seconds=2.5 * JOB_SECONDS) as client:
        source = client.submit("red")
        client.submit("red", inputs={"image": source})
        with pytest.raises(OverBudget, match=r"used 0\.0 of its 8\.3 .* need 10\.0 more"):
            client.submit("red", inputs={"image": source})


def test_a_budget_counts_queued_and_running_jobs_and_gets_back_what_is_canceled(api_only, worker):
    with customer(api_only, budget_gpu_seconds=3 * JOB_SECONDS) as client:
        with pytest.raises(OverBudget) as refused:
            client.submit_batch([{"prompt": "red"}] * 4)
        assert (refused.value.status, refused.value.code) == (402, "over_budget")
        assert list(client.jobs()) == []

        running = client.submit("red")
        waiting = client.submit("red", inputs={"image": running})
        report(worker, worker.claim(), gpu_seconds=1, fraction=0.5)
        assert [row.gpu_seconds for row in client.usage()] == [1]
        left = 3 * JOB_SECONDS - 1 - JOB_SECONDS / 2 - JOB_SECONDS
        assert client.estimate("red").budget_left_gpu_seconds == pytest.approx(left)

        client.delete(running)
        assert client.get(waiting).status == "failed"
        assert [row.gpu_seconds for row in client.usage()] == [1]
        assert [is_accepted(client) for _ in range(3)] == [True, True, False]


def test_last_months_usage_does_not_count(api_only, worker):
    with customer(api_only, budget_gpu_seconds=JOB_SECONDS) as client:
        client.submit("red")
        worker.finish(gpu_seconds=JOB_SECONDS)
        assert not is_accepted(client)
        api_only.sql("UPDATE usage SET day = date_trunc('month', day)::date - 1 WHERE NOT folded RETURNING day")
        assert is_accepted(client)


def test_an_overrun_fails_queued_jobs_first_and_a_retry_is_judged_by_what_it_has_left(api_only, worker):
    with customer(api_only, budget_gpu_seconds=100) as client:
        long = client.submit("red", seconds=20)
        queued = client.submit("red")
        bystander = worker.submit(priority=-1)
        lease = worker.claim()
        worker.do(artifacts.add, long.id, [worker.upload(lease, "stream", facts={"seconds": 2})])
        for gpu_seconds, stopped in ((99, []), (101, [queued.id]), (106, [long.id])):
            report(worker, lease, gpu_seconds, fraction=0.97)
            assert [job.id for job in worker.do(budgets.stop_overruns)] == stopped
        assert client.get(long).error.code == "over_budget"
        assert client.get(long).gpu_seconds == 106
        assert api_only.client.get(bystander).status == "queued"

        with pytest.raises(OverBudget):
            client.retry(long)
        a_fifth = client.estimate("red", seconds=20).gpu_seconds / 5
        api_only.client.set_limits(client.name, budget_gpu_seconds=106 + a_fifth)
        assert client.retry(long).segments == 1


def test_at_the_budget_only_running_jobs_that_are_nearly_done_go_on(api_only, worker):
    with customer(api_only, budget_gpu_seconds=100) as client:
        client.submit_batch([{"prompt": "red"}] * 4)
        leases = worker.stack(4)
        for lease, fraction in zip(leases, (0, 0.8, 0.9, 0.99), strict=True):
            report(worker, lease, gpu_seconds=25, fraction=fraction)
        assert {job.id for job in worker.do(budgets.stop_overruns)} == {lease.job_id for lease in leases[:2]}
        report(worker, leases[3], gpu_seconds=25, fraction=0.99, stage="publishing")
        report(worker, leases[2], gpu_seconds=40, fraction=0.9)
        assert [job.id for job in worker.do(budgets.stop_overruns)] == [leases[2].job_id]


def test_a_budget_stays_until_it_is_removed(api_only):
    with customer(api_only) as client:
        assert said(api_only, "accounts", "set", client.name, "--budget-gpu-seconds", 0)["budget_gpu_seconds"] == 0
        assert said(api_only, "accounts", "set", client.name, "--max-queued", 5)["budget_gpu_seconds"] == 0
        refused = run(api_only, "render", "red", "--no-wait", code=5, FARM_API_KEY=client.key)
        assert "Ask an admin" in refused.output
        assert said(api_only, "accounts", "set", client.name, "--no-budget")["budget_gpu_seconds"] is None
        assert is_accepted(client)


def test_the_limits_of_an_account_with_no_budget_have_only_the_fields_that_older_clients_know(api_only):
    with customer(api_only) as client:
        limits = api_only.http.patch(f"/v1/accounts/{client.name}", json={"max_running": 2}).json()
    assert limits.keys() == {"max_priority", "max_queued", "max_running", "requests_per_second"}


def test_a_job_that_has_just_started_takes_no_more_of_the_budget_than_its_estimate(api_only, worker):
    with customer(api_only, budget_gpu_seconds=2 * JOB_SECONDS) as client:
        client.submit("red")
        lease = worker.claim()
        report(worker, lease, gpu_seconds=1.1 * JOB_SECONDS, fraction=0.5)
        assert not is_accepted(client)
        api_only.sql("UPDATE jobs SET progress = '{}' RETURNING id")
        report(worker, lease, gpu_seconds=0.2, fraction=0)
        assert is_accepted(client)
