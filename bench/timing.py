"""How the benchmarks time things, and report as they go."""

import statistics
import time

STARTED = time.monotonic()


def say(text):
    """Print a line, with the seconds since the benchmark started."""
    print(f"[{time.monotonic() - STARTED:4.0f} s] {text}", flush=True)


def seconds_of(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def sample(measure, times, within_seconds=float("inf")):
    """Take a measurement several times. It is taken fewer times, but at least once, if the seconds run out."""
    deadline = time.monotonic() + within_seconds
    samples = [measure()]
    while len(samples) < times and time.monotonic() < deadline:
        samples.append(measure())
    return samples


def median_ms(seconds):
    return 1000 * statistics.median(seconds)


def job_seconds(job):
    """From a job's start to its end."""
    return (job.finished_at - job.started_at).total_seconds()
