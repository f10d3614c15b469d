"""The order of the queue, what it tells users and autoscalers, and how admins steer it."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from farm import Client
from farm.server.fleet import commands, usage, workers
from farm.server.jobs import batches, claim, transitions
from farm.server.queue import forecast, lanes, queue_counts, timings
from farm.spec.admin import Worker
from farm.spec.errors import Conflict, Forbidden, InvalidRequest, NotFound
from farm.spec.job import Failure
from farm_worker.supervisor.health.models import ModelHealth
from farm_worker.supervisor.scheduler.catalogue import Catalogue
from tests.support.fake_worker import WORKER_ID, FakeWorker

CAUSE = Failure(code="render_failed", message="It went wrong.")


@pytest.fixture
def fake_worker(api_only):
    fake_worker = FakeWorker(api_only)
    fake_worker.do(lambda tx: tx.run("DELETE FROM timings; UPDATE models SET paused = false"))
    return fake_worker


def report(fake_worker, name="w", gpu_mb=0, state="idle", unfit=(), **fields):
    marks = dict.fromkeys(unfit, "It is gated.")
    worker = Worker(id=name, state=state, device="x", gpu_memory_mb=gpu_mb, model=None, notes=[], unfit=marks, **fields)
    fake_worker.do(workers.report, worker, dict.fromkeys(unfit, 1), 60, 0)


def demo(api_only):
    return next(found for found in api_only.client.request("GET", "/v1/queue")["models"] if found["model"] == "demo")


def test_accounts_take_turns_and_positions_foretell_the_order(api_only, fake_worker):
    big, small = (fake_worker.account(secrets.token_hex(4)) for _ in range(2))
    clients = [Client(api_only.url, account.key) for account in (big, small)]
    many = clients[0].submit_batch([{"prompt": "red"}] * 1200).jobs
    assert [job.queue_position for job in (many[0], many[998], many[-1])] == [1, 999, 1000]
    fake_worker.finish()
    few = [clients[1].submit("red") for _ in range(2)]
    order = [few[0], many[1], few[1], many[2], many[3]]
    positions = [clients[0 if job in many else 1].get(job).queue_position for job in order]
    assert positions == [1, 2, 3, 4, 5]
    assert [fake_worker.claim().job_id for _ in order] == [job.id for job in order]


def test_a_job_that_is_claimed_while_it_is_being_read_keeps_its_place(api_only, fake_worker):
    job = fake_worker.submit()
    [row] = api_only.sql("SELECT id, account_id, model, priority, seq, needs_mb FROM jobs")
    as_read = forecast.QueuedJob(**row, seconds_left=None, due_in=0, last_setback=None)
    fake_worker.claim()
    assert fake_worker.do(forecast.of, [as_read])[job].position == 1


def test_a_cap_holds_however_many_workers_claim_at_once(api_only, fake_worker):
    capped = fake_worker.account(secrets.token_hex(4), max_running=3)
    jobs = [capped.submit() for _ in range(30)]
    [lane] = fake_worker.do(lanes.open_to, 0)
    with ThreadPoolExecutor(8) as pool:
        taken = pool.map(lambda n: fake_worker.do(claim.take, claim.Claimant(f"w{n}", 0, 60), lane, None, 2), range(24))
        leases = [found.lease for some in taken for found in some]
    assert len(leases) == 3
    assert fake_worker.claim() is None
    report(fake_worker)
    assert Client(api_only.url, capped.key).get(jobs[-1]).waiting == "This account may run 3 at once."
    fake_worker.finish(leases[0])
    assert fake_worker.claim()


def test_a_queued_job_can_be_reprioritised_up_to_the_ceiling(api_only, fake_worker):
    user = fake_worker.account(secrets.token_hex(4), max_priority=2)
    client = Client(api_only.url, user.key)
    user.submit()
    second = user.submit()
    with pytest.raises(InvalidRequest, match="ceiling is 2"):
        client.request("PATCH", f"/v1/jobs/{second}", json={"priority": 3})
    with pytest.raises(NotFound):
        api_only.client.request("PATCH", f"/v1/jobs/{second}", json={"priority": 2})
    moved = client.request("PATCH", f"/v1/jobs/{second}", json={"priority": 2})
    assert moved["queue_position"] == 1
    assert moved["request"]["priority"] == 2
    assert fake_worker.claim().job_id == second
    with pytest.raises(Conflict):
        client.request("PATCH", f"/v1/jobs/{second}", json={"priority": 0})


def test_a_job_says_why_it_cant_start(api_only, fake_worker):
    job = fake_worker.submit()
    on_gpu = fake_worker.submit(generator_device="cuda", priority=1)
    assert api_only.client.get(job).waiting == demo(api_only)["waiting"] == "No worker is running."
    for fields, words in [({"declined": {"demo": "Not listed."}}, "Not listed."), ({"state": "asleep"}, "asleep")]:
        report(fake_worker, **fields)
        assert words in api_only.client.get(job).waiting
    report(fake_worker)
    assert [api_only.client.get(j).waiting for j in (job, on_gpu)] == [None, "It needs a GPU, and no worker has one."]
    assert api_only.client.request("POST", "/v1/models/demo/pause")["wanted_workers"] == 0
    assert api_only.client.get(job).waiting == "An admin has paused demo."
    assert fake_worker.claim() is None
    api_only.client.request("POST", "/v1/models/demo/resume")
    assert fake_worker.claim().job_id == job


def test_jobs_fail_only_when_every_worker_that_takes_the_model_is_unfit(fake_worker):
    report(fake_worker, "gated", unfit=["demo"])
    report(fake_worker, "other", state="asleep")
    assert fake_worker.do(workers.unservable) == []
    report(fake_worker, "other", declined={"demo": "Not listed."})
    assert fake_worker.do(workers.unservable) == [workers.Unservable("demo", "It is gated.")]


def test_a_cpu_worker_leaves_large_models_to_a_fleets_gpus_unless_told_to_take_them(fake_worker):
    def declined(*only):
        catalogue = Catalogue(only, ModelHealth(60))
        fake_worker.do(catalogue.refresh, 0)
        return catalogue.declined.keys() & {"demo", "sdxl"}

    assert declined() == set()
    report(fake_worker, gpu_mb=24_000, state="stopped")
    assert declined() == {"sdxl"}
    assert declined("sdxl") == {"demo"}


def test_a_job_that_outgrows_a_small_gpu_goes_to_a_larger_one(api_only, fake_worker):
    report(fake_worker, WORKER_ID, 12_000)
    report(fake_worker, "large", 80_000)
    job = fake_worker.submit(model="demo")
    while lease := fake_worker.claim(gpu_mb=12_000):
        fake_worker.do(transitions.set_back, lease, "out_of_memory", CAUSE)
    assert [attempt.outcome for attempt in api_only.client.get(job).attempts] == ["out_of_memory"] * 3
    assert fake_worker.claim(gpu_mb=80_000).job_id == job


def test_signals_and_etas_come_from_measured_times_and_exist_with_no_worker(api_only, fake_worker):
    batch = api_only.client.submit_batch([{"prompt": "red"}] * 13)
    assert batch.estimated_gpu_hours is None
    assert batch.jobs[0].progress.eta_seconds is None
    assert demo(api_only).items() >= {"queued": 13, "workers": 0, "wanted_workers": 1, "measured": False}.items()
    for seconds in (900, 100, 100):  # the first one compiled
        fake_worker.finish(gpu_seconds=seconds)
    for _ in range(2):
        now = demo(api_only)
        assert now.items() >= {"queued": 10, "backlog_gpu_seconds": 1000, "wanted_workers": 4, "measured": True}.items()
        assert now["oldest_wait_seconds"] > 0
        fake_worker.do(queue_counts.fold)
    report(fake_worker)
    assert [api_only.client.get(batch.jobs[i]).progress.eta_seconds for i in (3, 5)] == [100, 300]
    summary = api_only.client.request("GET", f"/v1/batches/{batch.id}/summary")
    assert summary["fraction"] == pytest.approx(3 / 13, 1e-3)
    assert summary["gpu_seconds"] == 1100
    assert summary["estimated_gpu_hours"] == pytest.approx(2100 / 3600)


def test_usage_outlives_its_jobs_and_each_account_sees_its_own(api_only, fake_worker):
    name = 'quote" back\\slash\n' + secrets.token_hex(4)
    user = fake_worker.account(name)
    client = Client(api_only.url, user.key)
    for _ in range(2):
        job = user.submit()
        fake_worker.finish(gpu_seconds=2.5)
        client.request("DELETE", f"/v1/jobs/{job}")
        fake_worker.do(usage.fold)
    user.submit()
    fake_worker.finish(gpu_seconds=1)
    fake_worker.submit()
    fake_worker.finish(gpu_seconds=7)
    user.submit()
    [own] = client.request("GET", "/v1/usage")["data"]
    assert own.items() >= {"account": name, "model": "demo", "gpu_seconds": 6, "succeeded": 3}.items()
    assert own in api_only.client.request("GET", "/v1/usage?since=0001-01-01")["data"]
    assert client.request("GET", "/v1/usage?until=2000-01-01")["data"] == []
    families = text_string_to_metric_families(api_only.http.get("/metrics").text)
    samples = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert samples["farm_gpu_seconds_total", name, "demo"] == 6
    assert samples["farm_jobs_queued", "demo"] == 1
    assert httpx2.get(f"{api_only.url}/metrics").status_code == 401
    for route in ("GET /metrics", "POST /v1/models/demo/pause", "POST /v1/workers/w/sleep", "POST /v1/invites"):
        with pytest.raises(Forbidden):
            client.request(*route.split())


def test_a_batch_announces_its_end_once_and_its_failures_are_retried_once(api_only, fake_worker):
    hook = {"url": "http://127.0.0.1:9/", "events": ["batch.finished", "job.failed"]}
    batch = api_only.client.request("POST", "/v1/batches", json={"jobs": [{"prompt": "red"}] * 2, "webhook": hook})
    fake_worker.finish()
    assert fake_worker.do(batches.announce_finished) == 0
    fake_worker.do(transitions.fail, fake_worker.claim(), CAUSE)
    assert [fake_worker.do(batches.announce_finished) for _ in range(2)] == [1, 0]
    failed, finished = api_only.sql("SELECT type, record FROM deliveries ORDER BY created_at")
    assert failed["type"] == "job.failed"
    assert finished["record"]["counts"] == {"succeeded": 1, "failed": 1}
    again = api_only.client.request("POST", f"/v1/batches/{batch['id']}/retry")
    assert [job["retry_of"] for job in again["jobs"]] == [batch["jobs"][1]["id"]]
    with pytest.raises(Conflict):
        api_only.client.request("POST", f"/v1/batches/{batch['id']}/retry")
    for route in ("GET {}/summary", "POST {}/retry"):
        with pytest.raises(NotFound):
            Client(api_only.url, fake_worker.account("stranger").key).request(
                *route.format(f"/v1/batches/{batch['id']}").split()
            )
    fake_worker.finish()
    assert fake_worker.do(batches.announce_finished) == 1


def test_a_command_names_a_live_worker_and_fails_if_that_goes_away(api_only, fake_worker):
    with pytest.raises(NotFound):
        api_only.client.request("POST", "/v1/workers/w/drain")
    report(fake_worker)
    with pytest.raises(InvalidRequest, match="Did you mean 'demo'"):
        api_only.client.request("POST", "/v1/workers/w/preload", json={"model": "dem"})
    command = api_only.client.request("POST", "/v1/workers/w/drain")
    report(fake_worker, state="stopped")
    fake_worker.do(commands.tidy)
    assert command["status"] == "pending"
    assert api_only.client.request("GET", f"/v1/commands/{command['id']}")["status"] == "failed"


def test_an_ordinary_accounts_priority_orders_only_its_own_jobs(api_only, fake_worker):
    modest = fake_worker.account(secrets.token_hex(4))
    pushy = fake_worker.account(secrets.token_hex(4))
    granted = fake_worker.account(secrets.token_hex(4), max_priority=20)
    modest_jobs = [modest.submit() for _ in range(2)]
    pushy_jobs = [pushy.submit(priority=priority) for priority in (0, 10, 10)]
    granted_job = granted.submit(priority=1)
    order = [
        (granted, granted_job),
        (modest, modest_jobs[0]),
        (pushy, pushy_jobs[1]),
        (modest, modest_jobs[1]),
        (pushy, pushy_jobs[2]),
        (pushy, pushy_jobs[0]),
    ]
    positions = [Client(api_only.url, account.key).get(job).queue_position for account, job in order]
    assert positions == [1, 2, 3, 4, 5, 6]
    assert [fake_worker.claim().job_id for _ in order] == [job for _, job in order]


def test_a_job_behind_another_accounts_long_one_has_a_reason_and_an_eta_of_one_turn(api_only, fake_worker):
    fake_worker.submit()
    fake_worker.finish(gpu_seconds=2)
    job = fake_worker.submit()
    worker = Worker(id="w", state="rendering", device="x", gpu_memory_mb=0, model="demo", notes=[], unfit={})

    def behind(account_id, tier):
        fake_worker.do(workers.report, worker, {}, 60, 3600, workers.Turn(account_id, tier, seconds=10))
        found = api_only.client.get(job)
        return found.progress.eta_seconds, found.waiting

    assert behind(account_id=-1, tier=0) == (
        9,
        "Every worker is busy. Another account's job gives way at the end of its turn.",
    )
    assert behind(account_id=-1, tier=5) == (3602, "Every worker is busy with jobs of higher priority.")
    assert behind(fake_worker.caller.account_id, tier=0) == (3602, None)


def test_a_job_that_waits_out_a_setback_says_why(api_only, fake_worker):
    report(fake_worker)
    job = fake_worker.submit()
    fake_worker.do(lambda tx: tx.run("UPDATE jobs SET losses = 9"))
    full_disk = Failure(code="worker_unfit", message="The disk is full.")
    fake_worker.do(transitions.set_back, fake_worker.claim(), "released", full_disk)
    assert api_only.client.get(job).waiting == "It is tried again shortly. The disk is full."


def test_timings_of_shapes_that_nobody_renders_are_deleted(api_only, fake_worker):
    for quality in ("exact", "fast"):
        fake_worker.do(lambda tx: tx.run("UPDATE timings SET observed_at = now() - interval '8 days'"))
        fake_worker.submit(quality=quality)
        fake_worker.finish(gpu_seconds=1)
    assert len(api_only.sql("SELECT shape FROM timings")) == 3
    fake_worker.do(timings.forget_unused)
    assert len(api_only.sql("SELECT shape FROM timings")) == 2
