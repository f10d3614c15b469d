"""What became of a run's good jobs."""

from collections import Counter
from dataclasses import dataclass

import boto3
import numpy as np

from bench.chaos.good_account import digests

ACCOUNTED_FOR = """
    SELECT key FROM artifacts UNION SELECT key FROM files UNION SELECT key FROM objects WHERE sweep_at > now()"""


@dataclass(frozen=True)
class Waits:
    """In seconds, from the moment when a job's account first tried to submit it."""

    median: float
    percentile_90: float
    longest: float

    @classmethod
    def of(cls, seconds):
        return cls(*map(float, np.percentile(seconds or [np.nan], [50, 90, 100])))

    def __str__(self):
        return f"median {self.median:.3f} s, 90% within {self.percentile_90:.3f} s, longest {self.longest:.1f} s"


@dataclass(frozen=True)
class Report:
    jobs: int
    damage: dict[str, int]
    failures: dict[str, int]
    until_start: Waits
    until_result: Waits
    """The wait that runs are compared by: a job can be started and still be kept waiting."""
    attempts: dict[str, int]
    replayed_calls: int
    webhooks_verified: int
    faults: dict[str, int]
    bad_jobs: dict[str, dict[str, int]]

    def describe(self):
        return "\n".join(f"{name.replace('_', ' ')}: {value}" for name, value in vars(self).items())


def make_report(testbed, good, *, faults, bad_jobs):
    """Only the good account's counted jobs have a webhook, which is how they are told in the database."""
    stored = {row["id"] for row in testbed.site.sql("SELECT id FROM jobs WHERE request->>'webhook' IS NOT NULL")}
    jobs = [good.client.get(job_id) for job_id in good.accepted.keys() & stored]
    succeeded = [job for job in jobs if job.status == "succeeded"]
    failures = Counter(job.error.message for job in jobs if job.status == "failed")
    damage = {
        "lost": len(good.accepted.keys() - stored),
        "made twice": len(stored - good.accepted.keys()),
        "stuck": len(testbed.site.sql("SELECT 1 FROM jobs WHERE finished_at IS NULL")),
        "failed": sum(job.done and job.status != "succeeded" for job in jobs),
        "wrong": sum(digests(job) != good.undisturbed[good.accepted[job.id].order] for job in succeeded),
        "published twice": sum(_was_published_twice(job, good) for job in jobs),
        "final webhooks missing": sum(not good.final_webhooks[job_id] for job_id in good.accepted),
        "miscounted as queued": _miscounted_as_queued(testbed.site),
        "stray objects": _stray_objects(testbed.site),
    }
    wanted_at = {job_id: accepted.wanted_at for job_id, accepted in good.accepted.items()}
    return Report(
        jobs=len(good.accepted),
        damage=damage,
        failures=dict(failures),
        until_start=Waits.of([job.attempts[0].started_at.timestamp() - wanted_at[job.id] for job in succeeded]),
        until_result=Waits.of([job.finished_at.timestamp() - wanted_at[job.id] for job in succeeded]),
        attempts=dict(Counter(attempt.outcome for job in jobs for attempt in job.attempts)),
        replayed_calls=sum(job.metrics.replayed_calls for job in succeeded),
        webhooks_verified=sum(map(len, good.final_webhooks.values())),
        faults=faults,
        bad_jobs=bad_jobs,
    )


def _was_published_twice(job, good):
    successes = sum(attempt.outcome == "succeeded" for attempt in job.attempts)
    return successes > 1 or len(set(good.final_webhooks[job.id])) > 1


def _miscounted_as_queued(site):
    [counted] = site.sql("SELECT coalesce(sum(queued + blocked), 0) AS jobs FROM tallies")
    return abs(int(counted["jobs"]) - len(site.sql("SELECT 1 FROM jobs WHERE status = 'queued'")))


def _stray_objects(site):
    """Those that nothing refers to, and that the keeper has set no time to delete."""
    settings = site.settings
    s3 = boto3.resource(
        "s3",
        endpoint_url=settings.s3_endpoint,
        region_name=settings.s3_region,
        aws_access_key_id=settings.s3_access_key,
        aws_secret_access_key=settings.s3_secret_key.get_secret_value(),
    )
    accounted_for = {row["key"] for row in site.sql(ACCOUNTED_FOR)}
    return len({stored.key for stored in s3.Bucket(settings.s3_bucket).objects.all()} - accounted_for)
