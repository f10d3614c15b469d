"""When a stacked call fails, only the cause is blamed, and only for as long as it lasts."""

import pytest
import torch

from farm.spec.errors import InvalidRequest
from farm_worker.calls import batch_sizer

JOB = {"prompt": "a red circle moving left", "num_inference_steps": 4}

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("every_call_is_short")]


def largest_batch(harness, jobs=4):
    takes = [harness.start(**JOB) for _ in range(jobs)]
    assert [take.finish() for take in takes] == [None] * jobs
    return max(take.task.max_batch for take in takes)


def start_together(harness, **fields):
    """Two jobs whose first calls wait at the same time."""
    takes = [harness.start(**JOB, **fields) for _ in range(2)]
    for take in takes:
        harness.model.loop._resume(take.task)
    return takes


def fail_calls(harness, error, from_rows):
    def check(module, args, kwargs):
        if len(kwargs["hidden_states"]) >= from_rows:
            raise error

    return harness.pipeline.transformer.register_forward_pre_hook(check, with_kwargs=True)


def test_stacked_jobs_with_embeddings_of_the_wrong_width_fail_and_others_still_stack(demo):
    assert largest_batch(demo) == 4
    wrong = {"negative_prompt_embeds": {"embeds": torch.ones(1, 16, 7)}}
    takes = start_together(demo, inputs=wrong)
    assert all(isinstance(take.finish(), InvalidRequest) for take in takes)
    assert largest_batch(demo) == 4
    assert demo.notes() == []


def test_jobs_that_fail_only_when_stacked_finish_alone_and_limit_nobody_else(demo):
    hook = fail_calls(demo, RuntimeError("one row only"), from_rows=2)
    assert largest_batch(demo) == 1
    hook.remove()
    assert largest_batch(demo) == 4


def test_jobs_that_run_out_of_memory_alone_too_set_no_ceiling(demo):
    assert largest_batch(demo) == 4
    hook = fail_calls(demo, torch.OutOfMemoryError(), from_rows=1)
    takes = start_together(demo)
    assert all(isinstance(take.finish(), torch.OutOfMemoryError) for take in takes)
    hook.remove()
    assert largest_batch(demo) == 4


def test_a_ceiling_from_running_out_of_memory_holds_and_then_expires(demo, monkeypatch):
    hook = fail_calls(demo, torch.OutOfMemoryError(), from_rows=4)
    largest_batch(demo)
    hook.remove()
    assert largest_batch(demo) == 2
    monkeypatch.setattr(batch_sizer, "CEILING_SECONDS", 0)
    assert largest_batch(demo) == 4
