"""Jobs that crash, hang, run out of memory or give garbage, and what becomes of them and their neighbours."""

import os
import shutil
from pathlib import Path

import pytest
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from tests.support import clips, faulty, tiny
from tests.support.harness import Site, until

pytestmark = pytest.mark.slow
HANG_SECONDS = 5


@pytest.fixture(scope="module")
def shaky(servers, faulty_model):
    with Site(servers, hang_seconds=HANG_SECONDS, journal_seconds=60) as site:
        site.start("worker", "api", "keeper", **faulty.ENVIRONMENT)
        site.add_model("faulty", faulty_model)
        yield site


@pytest.fixture
def render(shaky):
    def run(steps, **fields):
        return shaky.client.wait(
            shaky.client.submit("a red circle moving left", model="faulty", num_inference_steps=steps, **fields)
        )

    assert run(2).status == "succeeded"
    return run


def outcomes(job):
    return [attempt.outcome for attempt in job.attempts]


def test_a_job_that_always_crashes_the_engine_fails_and_its_batch_mates_succeed(shaky, render):
    colours = ["red", "green", "blue"]
    mates = [
        {"model": "faulty", "prompt": f"a {colour} circle moving up", "num_inference_steps": 12} for colour in colours
    ]
    poison, *others = shaky.client.generate_batch([mates[0] | {"num_inference_steps": faulty.CRASH}, *mates])
    assert poison.status == "failed"
    assert poison.error.code == "engine_crashed"
    assert outcomes(poison) == ["crashed"] * 4
    assert [outcomes(job) for job in others] == [["crashed", "succeeded"]] * 3
    assert [clips.meaning(clips.frames_of(job)) for job in others] == [(colour, "up") for colour in colours]


@pytest.mark.parametrize(("fault", "cause"), [(faulty.HANG, "hung"), (faulty.CUDA_FAULT, "exited")])
def test_a_hang_or_a_cuda_fault_restarts_the_engine(shaky, render, fault, cause):
    engine = shaky.engine("worker").pid
    job = shaky.client.submit("red", model="faulty", num_inference_steps=fault)
    first = until(lambda: [attempt for attempt in shaky.client.get(job).attempts if attempt.outcome])[0]
    shaky.client.cancel(job)
    assert first.outcome == "crashed"
    assert cause in first.cause
    assert render(2).status == "succeeded"
    assert shaky.engine("worker").pid != engine


@pytest.mark.parametrize(
    ("fault", "code", "words", "attempts"),
    [
        (faulty.NAN, "non_finite_output", "NaN", ["failed"]),
        (faulty.REFUSAL, "invalid_request", "won't do", ["failed"]),
        (faulty.BUG, "render_failed", "a bug in the solver", ["errored"] * 4),
        (faulty.NEVER_FITS, "out_of_memory", "smaller size", ["out_of_memory"] * 3),
    ],
)
def test_a_jobs_own_fault_fails_it_with_the_cause_and_spares_the_engine(shaky, render, fault, code, words, attempts):
    engine = shaky.engine("worker").pid
    job = render(fault)
    assert job.error.code == code
    assert words in job.error.message
    assert outcomes(job) == attempts
    assert job.outputs == []
    assert shaky.engine("worker").pid == engine


def test_out_of_memory_in_decoding_retries_tiled_without_denoising_again_and_leaves_no_trace(render):
    for _ in range(2):
        job = render(faulty.NEEDS_TILING)
        assert outcomes(job) == ["out_of_memory", "succeeded"]
        assert job.metrics.computed_calls == 0
        assert clips.meaning(clips.frames_of(job)) == ("red", "left")


def test_a_deadline_stops_a_running_job(render):
    job = render(1000, deadline_seconds=1)
    assert job.error.code == "deadline_exceeded"
    assert outcomes(job) == ["failed"]


SLOW_COMPILER = """#!/bin/sh
mkdir "$0.was-slow" 2>/dev/null && sleep {seconds}
exec {compiler} "$@"
"""


@tiny.needs_compiler
def test_compiling_costs_neither_the_engine_nor_the_lease(site, tmp_path):
    """The compiler's first run outlasts both. Its cache is the other tests', which saves half a minute."""
    cache = Path(default_cache_dir())
    cache.mkdir(exist_ok=True)
    (site.folder.path / cache.name).symlink_to(cache)
    compiler = tmp_path / "g++"
    compiler.write_text(SLOW_COMPILER.format(seconds=HANG_SECONDS + 1, compiler=shutil.which("g++")))
    compiler.chmod(0o700)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    site.start("worker", "api", "keeper", compile="on", hang_seconds=HANG_SECONDS, PATH=path)
    assert not (tmp_path / "g++.was-slow").exists()
    site.add_model("wan", tiny.saved(tiny.wan, tmp_path / "wan"))
    job = site.client.generate("red", model="wan", width=32, height=32, num_frames=5, num_inference_steps=2)
    assert outcomes(job) == ["succeeded"]
    assert job.metrics.compiled
    assert site.client.timeline(job).totals["compiling"] > HANG_SECONDS
    assert (tmp_path / "g++.was-slow").exists()
