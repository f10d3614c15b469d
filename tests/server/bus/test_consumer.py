"""Celery inside a worker: attempts as tasks, Celery's own tools, and a Redis that comes and goes."""

import itertools
import json
import signal

import pytest

from farm.server.bus import Bus, model_queue
from farm.server.bus.attempts import NOT_RUNNING
from farm.server.fleet import invites
from farm.server.services import Services
from farm.spec.fleet import NewInvite
from tests.support.celery_node import CeleryNode, celery
from tests.support.harness import Site, parse_env, until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_site(servers):
    with Site(servers) as site:
        yield site


@pytest.fixture(scope="module")
def bus(shared_site):
    return Bus(shared_site.settings)


@pytest.fixture(scope="module")
def invited(shared_site, bus):
    """A node with an invited worker's rights, which are the narrowest."""
    issued = invites.issue(Services.connect(shared_site.settings), NewInvite(name="studio"))
    node = CeleryNode(shared_site, "invited", redis_url=parse_env(issued.env)["FARM_REDIS_URL"])
    until(lambda: inspect(bus, node).ping())
    return node


def inspect(bus, node):
    return bus.app.control.inspect([node.hostname], timeout=1)


def active_jobs(bus, node):
    replies = until(inspect(bus, node).active)
    return sorted(task["args"][0] for task in replies[node.hostname] if task["name"] == "farm.run_attempt")


def events_until(bus, is_last, *, after):
    """Call `after`, and collect Celery's events as Flower does, up to the first for which `is_last` holds."""
    events = []

    def collect(event):
        events.append(event)
        if is_last(event):
            receiver.should_stop = True

    with bus.app.connection_for_read() as connection:
        receiver = bus.app.events.Receiver(connection, handlers={"*": collect})
        for _ in receiver.itercapture(timeout=60):
            if events and after:  # an event shows that the subscription has begun
                after()
                after = None
    return events


def test_the_celery_command_shows_a_worker_and_the_job_that_it_runs(invited, bus):
    invited.tell("start", "job_shown")
    until(lambda: active_jobs(bus, invited) == ["job_shown"])
    only_this_node = ["--timeout=30", f"--destination={invited.hostname}"]
    assert f"{invited.hostname}: OK" in celery(invited.site, "status", *only_this_node).stdout
    active = json.loads(celery(invited.site, "inspect", "active", "--json", *only_this_node).stdout)
    assert [(task["name"], task["args"]) for task in active[invited.hostname]] == [
        ("farm.run_attempt", ["job_shown", 1])
    ]
    assert "farm.job_queued" in inspect(bus, invited).registered()[invited.hostname]
    invited.tell("end", "job_shown")
    until(lambda: active_jobs(bus, invited) == [])


def test_events_tell_of_heartbeats_and_of_how_an_attempt_ended(invited, bus):
    def run_a_job():
        invited.tell("start", "job_watched")
        until(lambda: active_jobs(bus, invited) == ["job_watched"])
        invited.tell("end", "job_watched")

    events = events_until(bus, lambda event: event.get("result") == "'rendered'", after=run_a_job)
    latest = {event["type"]: event for event in events if event["hostname"] == invited.hostname}
    assert latest.keys() >= {"worker-heartbeat", "task-received", "task-started", "task-succeeded"}
    assert latest["task-received"]["args"] == "('job_watched', 1)"


def test_an_attempt_runs_inside_its_task(invited):
    def next_ran_inside_a_task():
        job_id = f"job_inside_{next(numbers)}"
        invited.tell("start", job_id)
        invited.tell("end", job_id)
        return until(lambda: invited.runs_of(job_id))[0]["task"] == "farm.run_attempt"

    numbers = itertools.count()
    until(next_ran_inside_a_task, 30)  # on a busy machine a task may come too late


def test_a_hundred_attempts_run_at_once_and_each_only_once(invited, bus):
    job_ids = [f"job_{number:03}" for number in range(100)]
    for job_id in job_ids:
        invited.tell("start", job_id)
    until(lambda: active_jobs(bus, invited) == job_ids)
    for job_id in job_ids:
        invited.tell("end", job_id)
    until(lambda: active_jobs(bus, invited) == [])
    assert sorted(run["job"] for run in invited.logged("running") if run["job"] in job_ids) == job_ids


def test_a_message_that_is_repeated_stale_or_for_an_unclaimed_job_runs_nothing(invited, bus):
    invited.tell("start", "job_real")
    until(lambda: active_jobs(bus, invited) == ["job_real"])
    runs = until(lambda: invited.runs_of("job_real") and invited.logged("running"))
    ignored = []

    def send_them():
        for job_id, attempt in [("job_real", 1), ("job_real", 0), ("job_unclaimed", 1)]:
            bus.attempt_claimed(invited.name, job_id, attempt)

    def all_were_ignored(event):
        if event.get("result") == repr(NOT_RUNNING):
            ignored.append(event)
        return len(ignored) == 3

    events_until(bus, all_were_ignored, after=send_them)
    assert invited.logged("running") == runs
    invited.tell("end", "job_real")
    until(lambda: active_jobs(bus, invited) == [])


def test_listening_to_a_new_queue_ends_the_blocking_read_of_the_old_ones(invited, bus):
    def tasks_run():
        return until(inspect(bus, invited).stats)[invited.hostname]["total"]

    invited.tell("listen", model_queue("added"))
    until(lambda: "farm.queues_changed" in tasks_run(), 30)


def test_revoking_a_task_names_the_command_that_cancels_a_job(invited, bus):
    [reply] = bus.app.control.revoke("any", terminate=True, destination=[invited.hostname], reply=True, timeout=30)
    assert "farm jobs cancel" in reply[invited.hostname]["error"]


def test_celerys_tools_are_told_no_password(shared_site, bus):
    node = CeleryNode(shared_site, "owner")
    tools = inspect(bus, node)
    for question in (tools.conf, tools.stats, tools.report):
        assert shared_site.servers.identity.valkey_password not in str(until(question))

    bus.app.control.shutdown(destination=[node.hostname])
    assert shared_site.process(node.name).wait(60) == -signal.SIGTERM


def test_without_redis_an_attempt_just_runs(shared_site):
    node = CeleryNode(shared_site, "alone", redis_url="off")
    node.tell("start", "job_alone")
    assert [run["task"] for run in until(lambda: node.runs_of("job_alone"))] == [None]


@pytest.mark.parametrize("fault", ["refuse", "silence_existing"])
def test_attempts_go_on_through_a_fault_and_the_consumer_connects_again(shared_site, bus, fault):
    relay = shared_site.relay("redis")
    node = CeleryNode(shared_site, fault, redis_url=relay.url)
    node.tell("listen", model_queue(f"{fault}-before"))
    bus.job_queued(f"{fault}-before", "job_queued")
    until(lambda: node.logged("woken"))

    getattr(relay, fault)()
    node.tell("listen", model_queue(f"{fault}-after"))
    node.tell("start", "job_meanwhile")
    until(lambda: node.runs_of("job_meanwhile"))
    if fault == "refuse":
        relay.recover()

    until(lambda: active_jobs(bus, node) == ["job_meanwhile"])
    assert len(node.runs_of("job_meanwhile")) == 1
    queues = {queue["name"] for queue in until(inspect(bus, node).active_queues)[node.hostname]}
    assert queues == {f"farm.node.{fault}", model_queue(f"{fault}-after")}
    bus.job_queued(f"{fault}-after", "job_queued")
    bus.recheck_leases(node.name)
    until(lambda: len(node.logged("woken")) == 2 and node.logged("rechecking"))
