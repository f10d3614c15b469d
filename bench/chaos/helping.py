"""Helpers join, leave, freeze and are killed while jobs render. Is every result right, at its first attempt?

./run python -m bench.chaos.helping --jobs 200 --seed 1

Jobs go one at a time, so a worker that is struck holds no job of its own. Each strike comes at a random moment after a
helper has joined. A job with guidance is `exact`, and must equal one worker's bit for bit. A job without splits its
tokens instead, and must be within rounding. It exits with 1 if any job came to harm.
"""

import random
import signal
import time
from collections import Counter
from contextlib import contextmanager, suppress

import numpy
import psutil

from bench.command_line import read_options
from bench.fleet.side_by_side import side_by_side
from bench.timing import say
from farm_worker.supervisor.helping.board import Board
from tests.support.clips import frames_of
from tests.support.harness import until

SMALL = {"prompt": "a red circle moving left", "num_frames": 5, "num_inference_steps": 8, "format": "frames"}
KINDS = {
    "guidance": {"quality": "exact"},
    "sequence": {"quality": "lossless", "guidance_scale": 1},
}
SEEDS = range(3)
MOST_LEVELS_OFF = 2
"""Of 255, in any pixel of a job that split its tokens."""
LONGEST_FREEZE_SECONDS = 2.5


class Strikes:
    """Each is a context, inside which the job ends."""

    def __init__(self, bench, dice):
        self._bench = bench
        self._site = bench.site
        self._dice = dice

    @contextmanager
    def nothing(self, name):
        yield

    @contextmanager
    def own_job(self, name):
        """Whichever idle worker takes it."""
        job = self._site.client.submit(**SMALL | {"num_inference_steps": 1})
        yield
        finished = self._site.client.wait(job)
        if (finished.status, len(finished.attempts)) != ("succeeded", 1):
            raise SystemExit(f"A helper's own job came to harm: {finished}")

    @contextmanager
    def drain(self, name):
        self._bench.command(name, "drain")
        yield
        self._bench.command(name, "wake")

    @contextmanager
    def sleep(self, name):
        self._bench.command(name, "sleep")
        yield
        self._bench.command(name, "wake")

    @contextmanager
    def freeze_briefly(self, name):
        with self._site.frozen(name):
            time.sleep(self._dice.uniform(0, LONGEST_FREEZE_SECONDS))
        yield

    @contextmanager
    def freeze_until_the_end(self, name):
        with self._site.frozen(name):
            yield

    @contextmanager
    def freeze_engine(self, name):
        engine = self._site.engine(name)
        engine.send_signal(signal.SIGSTOP)
        yield
        with suppress(psutil.NoSuchProcess):
            engine.send_signal(signal.SIGCONT)

    @contextmanager
    def kill_engine(self, name):
        self._site.engine(name).kill()
        yield

    @contextmanager
    def kill_worker(self, name):
        self._site.kill(name)
        yield
        self._site.revive()


WEIGHTS = {
    "nothing": 20,
    "own_job": 25,
    "drain": 12,
    "sleep": 10,
    "freeze_briefly": 9,
    "freeze_until_the_end": 9,
    "freeze_engine": 9,
    "kill_engine": 3,
    "kill_worker": 3,
}
"""A kill is rare because a new engine takes seconds to start."""


class Run:
    def __init__(self, bench, names, seed):
        self.site = bench.site
        self.names = names
        self.counts = Counter()
        self._dice = random.Random(seed)
        self._strikes = Strikes(bench, random.Random(seed))
        self._board = Board.in_folder(self.site.folder.path)
        self._alone = {}

    def render_references(self):
        for kind, fields in KINDS.items():
            for seed in SEEDS:
                self._alone[kind, seed] = self.site.client.generate(**SMALL, **fields, seed=seed, gpus=1)

    def render_one(self):
        """Returns what is wrong with the job, if anything is."""
        [kind] = self._dice.choices(list(KINDS), [2, 1])
        [strike] = self._dice.choices(list(WEIGHTS), list(WEIGHTS.values()))
        seed = self._dice.choice(SEEDS)
        delay = self._dice.uniform(0, 0.4) * self._alone[kind, seed].gpu_seconds
        until(lambda: sum(self.site.worker(name).get("state") == "idle" for name in self.names) >= 2)

        job = self.site.client.submit(**SMALL, **KINDS[kind], seed=seed)
        victim = self._wait_for_helper(job)
        time.sleep(delay)
        if victim is None or self.site.client.get(job).done:
            strike = "nothing"
        with getattr(self._strikes, strike)(victim):
            job = self.site.client.wait(job)
        self.counts[strike] += 1
        self.counts[f"{kind} jobs"] += 1
        self.counts[f"{kind} jobs that shared calls"] += job.metrics.max_gpus > 1
        if harm := _harm(job, self._alone[kind, seed]):
            return f"{job.id} ({kind}, {strike}): {harm}"
        return None

    def _wait_for_helper(self, job):
        """The name of a worker that has joined the job. None if the job ends with none."""
        while not self.site.client.get(job).done:
            for _ in range(10):  # the board costs much less to ask than the API
                if name := self._find_helper(job):
                    return name
                time.sleep(0.02)
        return None

    def _find_helper(self, job):
        if not any(notice.joined and notice.lease.job_id == job.id for notice in self._board.read()):
            return None
        helpers = [name for name in self.names if self._is_helping(name, job)]
        return random.choice(helpers) if helpers else None

    def _is_helping(self, name, job):
        """By its log, since its row lags."""
        since_it_left = self.site.log(name).rpartition('"help_ended"')[2]
        return any('"helping"' in line and job.id in line for line in since_it_left.splitlines())


def _harm(job, alone):
    if job.status != "succeeded" or len(job.attempts) != 1:
        return f"{job.status}, after {[(attempt.outcome, attempt.cause) for attempt in job.attempts]}"
    off = numpy.abs(frames_of(job).astype(int) - frames_of(alone)).max()
    allowed = 0 if job.request["quality"] == "exact" else MOST_LEVELS_OFF
    return f"a pixel is {off} levels off" if off > allowed else None


def main():
    options = read_options(__doc__, jobs=200, seed=1, workers=3)
    names = [f"worker-{number}" for number in range(options.workers)]
    with side_by_side(split_seconds=0, OMP_NUM_THREADS=1, CUDA_VISIBLE_DEVICES="") as bench:
        bench.site.start(*names)
        run = Run(bench, names, options.seed)
        run.render_references()
        started = time.monotonic()
        harmed = 0
        for number in range(1, options.jobs + 1):
            if harm := run.render_one():
                harmed += 1
                say(harm)
            if number % 25 == 0:
                say(f"{number} jobs in {time.monotonic() - started:.0f} s")
        for name, count in sorted(run.counts.items()):
            say(f"{count:5} {name.replace('_', ' ')}")
        say(f"{options.jobs - harmed} of {options.jobs} jobs were right at their first attempt")
    if harmed:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
