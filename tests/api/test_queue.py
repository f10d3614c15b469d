"""The order of the queue, what it tells users and autoscalers, and how admins steer it."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from farm import Client, workers
from farm.fleet import commands, tallies, usage
from farm.jobs import batches, claim, forecast, lanes, records, transitions
from farm.spec.admin import Worker
from farm.spec.errors import Conflict, Forbidden, InvalidRequest, NotFound
from farm.spec.job import Failure
from farm_worker.supervisor.catalogue import Catalogue
from tests.support.clerk import Clerk

CAUSE = Failure(code="render_failed", message="It went wrong.")


@pytest.fixture
def clerk(desk):
    (clerk := Clerk(desk)).do(lambda tx: tx.run("DELETE FROM timings; UPDATE models SET paused = false"))
    return clerk


def report(clerk, name="w", gpu_mb=0, state="idle", unfit=(), **fields):
    marks = dict.fromkeys(unfit, "It is gated.")
    worker = Worker(id=name, state=state, device="x", gpu_memory_mb=gpu_mb, model=None, notes=[], unfit=marks, **fields)
    clerk.do(workers.report, worker, dict.fromkeys(unfit, 1), 60, 0)


def demo(desk):
    return next(found for found in desk.client.request("GET", "/v1/queue")["models"] if found["model"] == "demo")


def test_accounts_take_turns_and_positions_foretell_the_order(desk, clerk):
    big, small = (clerk.account(secrets.token_hex(4)) for _ in range(2))
    clients = [Client(desk.url, account.key) for account in (big, small)]
    many = clients[0].submit_batch([{"prompt": "red"}] * 1200).jobs
    assert [job.queue_position for job in (many[0], many[998], many[-1])] == [1, 999, 1000]
    clerk.finish()
    few = [clients[1].submit("red") for _ in range(2)]
    order = [few[0], many[1], few[1], many[2], many[3]]
    assert [clients[job not in many].get(job).queue_position for job in order] == [1, 2, 3, 4, 5]
    assert [clerk.claim().job_id for _ in order] == [job.id for job in order]


def test_a_job_that_is_claimed_while_it_is_being_read_keeps_its_place(clerk):
    job = clerk.submit()
    record = clerk.do(lambda tx: tx.one(f"{records.MANY} WHERE id = %(id)s", id=job))
    clerk.claim()
    clerk.do(forecast.annotate, [record])
    assert record["queue_position"] == 1


def test_a_cap_holds_however_many_workers_claim_at_once(desk, clerk):
    capped = clerk.account(secrets.token_hex(4), max_running=3)
    jobs = [capped.submit() for _ in range(30)]
    [lane] = clerk.do(lanes.open_to, 0)
    with ThreadPoolExecutor(8) as pool:
        taken = pool.map(lambda n: clerk.do(claim.take, claim.Claimant(f"w{n}", 0, 60), lane, None, 2), range(24))
        leases = [found.lease for some in taken for found in some]
    assert (len(leases), clerk.claim()) == (3, None)
    report(clerk)
    assert Client(desk.url, capped.key).get(jobs[-1]).waiting == "This account may run 3 at once."
    clerk.finish(leases[0])
    assert clerk.claim()


def test_a_queued_job_can_be_reprioritised_up_to_the_ceiling(desk, clerk):
    user = clerk.account(secrets.token_hex(4), max_priority=2)
    client, (_, second) = Client(desk.url, user.key), (user.submit(), user.submit())
    with pytest.raises(InvalidRequest, match="ceiling is 2"):
        client.request("PATCH", f"/v1/jobs/{second}", json={"priority": 3})
    with pytest.raises(NotFound):
        desk.client.request("PATCH", f"/v1/jobs/{second}", json={"priority": 2})
    moved = client.request("PATCH", f"/v1/jobs/{second}", json={"priority": 2})
    assert (moved["queue_position"], moved["request"]["priority"], clerk.claim().job_id) == (1, 2, second)
    with pytest.raises(Conflict):
        client.request("PATCH", f"/v1/jobs/{second}", json={"priority": 0})


def test_a_job_says_why_it_cant_start(desk, clerk):
    job, on_gpu = clerk.submit(), clerk.submit(generator_device="cuda", priority=1)
    assert desk.client.get(job).waiting == demo(desk)["waiting"] == "No worker is running."
    for fields, words in [({"declined": {"demo": "Not listed."}}, "Not listed."), ({"state": "asleep"}, "asleep")]:
        report(clerk, **fields)
        assert words in desk.client.get(job).waiting
    report(clerk)
    assert [desk.client.get(j).waiting for j in (job, on_gpu)] == [None, "It needs a GPU, and no worker has one."]
    assert desk.client.request("POST", "/v1/models/demo/pause")["wanted_workers"] == 0
    assert (desk.client.get(job).waiting, clerk.claim()) == ("An admin has paused demo.", None)
    desk.client.request("POST", "/v1/models/demo/resume")
    assert clerk.claim().job_id == job


def test_jobs_fail_only_when_every_worker_that_takes_the_model_is_unfit(clerk):
    report(clerk, "gated", unfit=["demo"])
    report(clerk, "other", state="asleep")
    assert clerk.do(workers.unservable) == {}
    report(clerk, "other", declined={"demo": "Not listed."})
    assert clerk.do(workers.unservable) == {"demo": "It is gated."}


def test_a_cpu_worker_leaves_large_models_to_a_fleets_gpus_unless_told_to_take_them(clerk):
    def declined(*only):
        clerk.do((catalogue := Catalogue(only)).refresh, 0)
        return catalogue.declined.keys() & {"demo", "sdxl"}

    assert declined() == set()
    report(clerk, gpu_mb=24_000, state="stopped")
    assert (declined(), declined("sdxl")) == ({"sdxl"}, {"demo"})


def test_a_job_that_outgrows_a_small_gpu_goes_to_a_larger_one(desk, clerk):
    report(clerk, "clerk", 12_000)
    report(clerk, "large", 80_000)
    job = clerk.submit(model="demo")
    while lease := clerk.claim(gpu_mb=12_000):
        clerk.do(transitions.set_back, lease, "out_of_memory", CAUSE)
    assert [attempt.outcome for attempt in desk.client.get(job).attempts] == ["out_of_memory"] * 3
    assert clerk.claim(gpu_mb=80_000).job_id == job


def test_signals_and_etas_come_from_measured_times_and_exist_with_no_worker(desk, clerk):
    batch = desk.client.submit_batch([{"prompt": "red"}] * 13)
    assert (batch.estimated_gpu_hours, batch.jobs[0].progress.eta_seconds) == (None, None)
    assert demo(desk).items() >= {"queued": 13, "workers": 0, "wanted_workers": 1, "measured": False}.items()
    for seconds in (900, 100, 100):  # the first one compiled
        clerk.finish(gpu_seconds=seconds)
    for _ in range(2):
        now = demo(desk)
        assert now.items() >= {"queued": 10, "backlog_gpu_seconds": 1000, "wanted_workers": 4, "measured": True}.items()
        assert now["oldest_wait_seconds"] > 0
        clerk.do(tallies.fold)
    report(clerk)
    assert [desk.client.get(batch.jobs[i]).progress.eta_seconds for i in (3, 5)] == [100, 300]
    summary = desk.client.request("GET", f"/v1/batches/{batch.id}/summary")
    assert (summary["fraction"], summary["gpu_seconds"]) == (pytest.approx(3 / 13, 1e-3), 1100)
    assert summary["estimated_gpu_hours"] == pytest.approx(2100 / 3600)


def test_usage_outlives_its_jobs_and_each_account_sees_its_own(desk, clerk):
    user = clerk.account(name := 'quote" back\\slash\n' + secrets.token_hex(4))
    client = Client(desk.url, user.key)
    for _ in range(2):
        job, _ = user.submit(), clerk.finish(gpu_seconds=2.5)
        client.request("DELETE", f"/v1/jobs/{job}")
        clerk.do(usage.fold)
    user.submit(), clerk.finish(gpu_seconds=1), clerk.submit(), clerk.finish(gpu_seconds=7), user.submit()
    [own] = client.request("GET", "/v1/usage")["data"]
    assert own.items() >= {"account": name, "model": "demo", "gpu_seconds": 6, "succeeded": 3}.items()
    assert own in desk.client.request("GET", "/v1/usage?since=0001-01-01")["data"]
    assert client.request("GET", "/v1/usage?until=2000-01-01")["data"] == []
    families = text_string_to_metric_families(desk.http.get("/metrics").text)
    samples = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert (samples["farm_gpu_seconds_total", name, "demo"], samples["farm_jobs_queued", "demo"]) == (6, 1)
    assert httpx2.get(f"{desk.url}/metrics").status_code == 401
    for route in ("GET /metrics", "POST /v1/models/demo/pause", "POST /v1/workers/w/sleep", "POST /v1/invites"):
        with pytest.raises(Forbidden):
            client.request(*route.split())


def test_a_batch_announces_its_end_once_and_its_failures_are_retried_once(desk, clerk):
    hook = {"url": "http://127.0.0.1:9/", "events": ["batch.finished", "job.failed"]}
    batch = desk.client.request("POST", "/v1/batches", json={"jobs": [{"prompt": "red"}] * 2, "webhook": hook})
    clerk.finish()
    assert clerk.do(batches.announce_finished) == 0
    clerk.do(transitions.fail, clerk.claim(), CAUSE)
    assert [clerk.do(batches.announce_finished) for _ in range(2)] == [1, 0]
    failed, finished = desk.sql("SELECT type, record FROM deliveries ORDER BY created_at")
    assert (failed["type"], finished["record"]["counts"]) == ("job.failed", {"succeeded": 1, "failed": 1})
    again = desk.client.request("POST", f"/v1/batches/{batch['id']}/retry")
    assert [job["retry_of"] for job in again["jobs"]] == [batch["jobs"][1]["id"]]
    with pytest.raises(Conflict):
        desk.client.request("POST", f"/v1/batches/{batch['id']}/retry")
    for route in ("GET {}/summary", "POST {}/retry"):
        with pytest.raises(NotFound):
            Client(desk.url, clerk.account("stranger").key).request(*route.format(f"/v1/batches/{batch['id']}").split())
    clerk.finish()
    assert clerk.do(batches.announce_finished) == 1


def test_a_command_names_a_live_worker_and_fails_if_that_goes_away(desk, clerk):
    with pytest.raises(NotFound):
        desk.client.request("POST", "/v1/workers/w/drain")
    report(clerk)
    with pytest.raises(InvalidRequest, match="Did you mean 'demo'"):
        desk.client.request("POST", "/v1/workers/w/preload", json={"model": "dem"})
    command = desk.client.request("POST", "/v1/workers/w/drain")
    report(clerk, state="stopped")
    clerk.do(commands.tidy)
    assert (command["status"], desk.client.request("GET", f"/v1/commands/{command['id']}")["status"]) == (
        "pending",
        "failed",
    )
