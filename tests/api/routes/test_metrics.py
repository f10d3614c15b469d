"""/metrics counts how jobs ended."""

from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from farm.server.jobs import endings, transitions
from farm.spec.job import Failure
from tests.support.fake_worker import FakeWorker

COUNTED = ("farm_jobs_failed", "farm_job_wait_seconds", "farm_job_render_seconds")
BACKDATE = """UPDATE jobs SET created_at = now() - interval '140 s', started_at = now() - interval '100 s'
              WHERE status = 'running' RETURNING id"""


def scrape(site):
    families = text_string_to_metric_families(site.http.get("/metrics").text)
    samples = [sample for family in families if family.name in COUNTED for sample in family.samples]
    return Counter({(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples})


def test_endings_are_counted_once_and_survive_folding_and_deleting(api_only):
    fake = FakeWorker(api_only)
    job_ids = [fake.submit() for _ in range(3)]
    before = scrape(api_only)
    assert ("farm_jobs_failed_total", "demo", "worker_lost") in before
    first = fake.claim()
    second = fake.claim()
    api_only.sql(BACKDATE)
    fake.finish(first)
    fake.do(endings.fold)
    fake.do(transitions.fail, second, Failure(code="a_runners_own", message="No."))
    api_only.client.cancel(job_ids[2])

    after = scrape(api_only)
    rise = after - before
    assert {labels: jobs for labels, jobs in rise.items() if "failed" in labels[0]} == {
        ("farm_jobs_failed_total", "a_runners_own", "demo"): 1
    }
    assert [rise["farm_job_wait_seconds_bucket", bound, "demo"] for bound in ("30.0", "60.0", "+Inf")] == [0, 2, 2]
    assert round(rise["farm_job_wait_seconds_sum", "demo"], 3) == 80
    assert rise["farm_job_render_seconds_bucket", "60.0", "demo"] == 0
    assert rise["farm_job_render_seconds_count", "demo"] == 1

    fake.do(endings.fold)
    for job_id in job_ids:
        api_only.client.delete(job_id)
    assert scrape(api_only) == after
    assert api_only.sql("SELECT FROM endings") == []


def test_the_keepers_lag_is_the_age_of_the_oldest_work_that_waits_for_it(api_only):
    fake = FakeWorker(api_only)
    fake.do(endings.fold)
    assert "farm_keeper_lag_seconds 0.0" in api_only.http.get("/metrics").text
    fake.submit()
    fake.claim(lease_seconds=-100)
    assert fake.do(endings.keeper_lag_seconds) >= 100
    api_only.client.cancel(fake.submit())
    api_only.sql("UPDATE endings SET ended_at = ended_at - interval '900 s' RETURNING model")
    assert fake.do(endings.keeper_lag_seconds) >= 900
