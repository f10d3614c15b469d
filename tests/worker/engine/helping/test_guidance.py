"""One helper takes a step's other call, or half a call's rows. The result is what one engine would have made."""

import threading

import numpy as np
import pytest
import torch

from farm_worker.calls.batch_sizer import BatchSizer
from farm_worker.engine.helping import executor
from farm_worker.engine.helping.arrangement import ROUNDS
from farm_worker.protocol import HelpWanted, LimitHelpers, Sleep, StopHelping
from tests.support import tiny
from tests.support.engine_harness import lora
from tests.support.families import FAMILIES
from tests.support.harness import until
from tests.support.host import count_calls

STEPS = 8
JOB = {"prompt": "a red circle", "width": 16, "height": 16, "num_frames": 5, "num_inference_steps": STEPS}
EXACT = JOB | {"quality": "exact"}


@pytest.fixture(scope="module")
def alone(wan_host):
    return wan_host.owner.render(**EXACT)


def test_a_helper_computes_each_second_call_after_the_first_step(wan_host, helper, alone, monkeypatch):
    own_calls = count_calls(wan_host.owner, monkeypatch)
    take = wan_host.start(helper, **EXACT)

    assert np.array_equal(take.frames(), alone)
    assert [call.ordinal for call in own_calls] == [0, 1] + [0] * (STEPS - 1)
    metrics = take.metrics()
    assert metrics.computed_calls == 2 * STEPS
    assert metrics.max_gpus == 2
    assert metrics.helpers == [helper.name]
    assert metrics.helper_seconds > 0
    assert helper.wait_for_ending().attempt_id == take.start.attempt_id
    assert not any(helper.harness.scratch.glob("*"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan-two-experts", "qwen-image", "sd3", "z-image"])
def test_other_families_share_their_calls_or_their_rows(name, host_of, tmp_path):
    family = FAMILIES[name]
    host = host_of(tiny.saved(family.build, tmp_path / "model"))
    request = {"prompt": "a red circle", "negative_prompt": "blue", "num_inference_steps": 6}
    request |= family.request
    wanted = host.owner.render(**request).astype(int)
    take = host.start(host.add_helper(), **request)

    assert np.abs(take.frames() - wanted).max() <= 1
    assert take.metrics().max_gpus == 2


@pytest.mark.slow
def test_exact_never_halves_a_call(host_of, tmp_path):
    host = host_of(tiny.saved(tiny.sd3, tmp_path / "model"))
    take = host.owner.start(prompt="a red circle", width=32, height=32, num_inference_steps=3, quality="exact")
    host.owner.run_until(lambda: take.task.computed == 2)
    assert host.wish(take).wanted == 0
    take.stop()


def test_a_wrong_guess_is_not_used(wan_host, helper, monkeypatch):
    pipeline = wan_host.owner.pipeline
    transformer = pipeline.transformer
    ask = vars(transformer)["_call_impl"]

    def with_fading_prompts(**arguments):
        prompt = arguments["encoder_hidden_states"] * arguments["timestep"] / 1000
        return ask(**arguments | {"encoder_hidden_states": prompt})

    monkeypatch.setitem(vars(transformer), "_call_impl", with_fading_prompts)
    wanted = wan_host.owner.render(**EXACT)
    take = wan_host.start(helper, **EXACT)

    assert np.array_equal(take.frames(), wanted)
    assert take.metrics().max_gpus == 1


@pytest.mark.parametrize("command", [StopHelping(), Sleep()])
def test_a_helper_may_leave_with_a_call_unanswered_and_join_again(command, wan_host, helper, alone):
    take = wan_host.start(helper, **EXACT)
    wan_host.run_until_helped(take)
    with helper.frozen():
        computed = take.task.computed
        wan_host.owner.run_until(lambda: take.task.computed == computed + 1)
        helper.harness.engine.obey(command)
    assert not helper.wait_for_ending().lasting
    wan_host.owner.run_until(lambda: take.task.computed == computed + 2)
    assert take.task.help.helpers == ()

    until(lambda: wan_host.wish(take).joined == 0)
    wan_host.join(helper, take)
    wan_host.run_until_helped(take)
    assert np.array_equal(take.frames(), alone)


def test_a_frozen_helper_is_waited_for_once(wan_host, helper, alone, monkeypatch):
    take = wan_host.start(helper, **EXACT)
    wan_host.run_until_helped(take)
    helpers_calls = count_calls(helper.harness, monkeypatch)
    monkeypatch.setattr(executor, "LEAST_WAIT", 0)
    with helper.frozen():
        computed = take.task.computed
        wan_host.owner.run_until(lambda: take.task.computed == computed + 2)
        monkeypatch.setattr(executor, "LEAST_WAIT", 3600)
        assert np.array_equal(take.frames(), alone)
    helper.wait_for_ending()
    assert len(helpers_calls) == 1


def test_a_helper_that_stays_silent_makes_room_for_another(wan_host, helper, monkeypatch):
    for name in ("LEAST_WAIT", "SILENT_SECONDS", "SILENT_CALLS"):
        monkeypatch.setattr(executor, name, 0)
    take = wan_host.start(helper, **EXACT)
    with helper.frozen():
        wan_host.owner.run_until(lambda: wan_host.wish(take).joined == 0)
        assert wan_host.wish(take).wanted == 1
    take.stop()
    assert not helper.wait_for_ending().lasting


def test_a_helper_that_fails_leaves_for_good_and_the_job_goes_on(wan_host, helper, alone, monkeypatch):
    take = wan_host.start(helper, **EXACT)
    wan_host.run_until_helped(take)

    def run_out_of_memory(*args, **kwargs):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(helper.harness.pipeline.transformer.proj_out, "forward", run_out_of_memory)
    assert np.array_equal(take.frames(), alone)
    ending = helper.wait_for_ending()
    assert ending.lasting
    assert "no room" in ending.cause


def test_a_helper_whose_answers_differ_in_the_last_bit_is_not_used_at_exact(wan_host, helper, alone):
    layer = helper.harness.pipeline.transformer.proj_out
    with layer.register_forward_hook(lambda module, inputs, output: output.nextafter(output + 1)):
        take = wan_host.start(helper, **EXACT)
        assert np.array_equal(take.frames(), alone)
    assert take.metrics().max_gpus == 1
    assert "differed" in helper.wait_for_ending().cause


def test_a_helper_with_other_weights_is_turned_away(wan_host, tmp_path):
    stranger = wan_host.add_helper(tiny.saved(tiny.wan, tmp_path / "model", seed=1))
    take = wan_host.start(**EXACT)
    wan_host.owner.run_until(lambda: wan_host.wish(take).wanted)
    wan_host.offer(stranger, take)
    assert stranger.wait_for_ending().lasting
    assert wan_host.wish(take).joined == 0
    take.stop()


def test_a_jobs_lora_is_used_by_its_helper_and_is_gone_afterwards(wan_host, helper, alone, tmp_path):
    path = tiny.lora_file(tmp_path / "style.safetensors", {"transformer": wan_host.owner.pipeline.transformer})
    wanted = wan_host.owner.render(loras=[lora(path)], **EXACT)
    layers = dict(helper.harness.pipeline.transformer.named_modules())
    take = wan_host.start(helper, loras=[lora(path)], **EXACT)

    assert np.array_equal(take.frames(), wanted)
    assert not np.array_equal(wanted, alone)
    assert take.metrics().max_gpus == 2
    helper.wait_for_ending()
    assert dict(helper.harness.pipeline.transformer.named_modules()) == layers


def test_a_helped_job_resumes_from_its_journal_on_one_engine(wan_host, helper, alone):
    first = wan_host.start(helper, **EXACT)
    wan_host.owner.run_until(lambda: first.task.computed == 7)
    first.stop()
    helper.wait_for_ending()
    second = wan_host.owner.start(first.chunks(), **EXACT)

    assert np.array_equal(second.frames(), alone)
    assert second.task.replayed == 7


def test_the_step_cache_skips_the_same_steps_with_a_helper(wan_host, helper):
    request = JOB | {"quality": "fast", "num_inference_steps": 24}
    unhelped = wan_host.owner.start(**request)
    wanted = unhelped.frames()
    take = wan_host.start(helper, **request)

    assert np.array_equal(take.frames(), wanted)
    assert take.metrics().cached_calls == unhelped.metrics().cached_calls > 0
    assert take.metrics().max_gpus == 2


def test_a_job_that_an_urgent_one_sets_aside_lets_its_helper_go(wan_host, helper, alone):
    waiting = wan_host.start(helper, **EXACT)
    wan_host.run_until_helped(waiting)
    urgent = wan_host.start(priority=1, **EXACT)
    wan_host.owner.run_until(lambda: wan_host.wish(urgent).wanted)
    assert not helper.wait_for_ending().lasting
    assert wan_host.wish(waiting).wanted == 0

    wan_host.join(helper, urgent)
    assert np.array_equal(urgent.frames(), alone)
    wan_host.owner.run_until(lambda: wan_host.wish(waiting).wanted)
    assert np.array_equal(waiting.frames(), alone)


def test_a_lower_limit_sends_helpers_away_and_keeps_them_out(wan_host, helper):
    take = wan_host.start(helper, **EXACT)
    wan_host.owner.engine.obey(LimitHelpers(take.start.attempt_id, 0))
    helper.wait_for_ending()
    wan_host.owner.run_until(lambda: take.task.computed == 4)
    wan_host.offer(helper, take)
    helper.wait_for_ending()
    take.finish()
    assert take.metrics().max_gpus == 1


def test_short_calls_want_no_help(host_of, wan_folder):
    host = host_of(wan_folder, split_seconds=3600)
    take = host.owner.start(**EXACT)
    take.finish()
    assert not take.reports(HelpWanted)


def test_help_that_measures_no_faster_is_given_up(host_of, wan_folder, alone, monkeypatch):
    monkeypatch.setattr(BatchSizer, "call_seconds", lambda sizer, workload: 1e-6)
    host = host_of(wan_folder, split_seconds=1e-9)
    helper = host.add_helper()
    helpers_calls = count_calls(helper.harness, monkeypatch)
    take = host.start(helper, **EXACT)

    assert np.array_equal(take.frames(), alone)
    assert len(helpers_calls) == 1 + ROUNDS
    assert helper.wait_for_ending().lasting


def test_a_setting_that_a_pipeline_changes_in_mid_render_ends_the_sharing(wan_host, helper, monkeypatch):
    norm = wan_host.owner.pipeline.transformer.norm_out

    def render(*helpers):
        take = wan_host.start(*helpers, **EXACT)
        wan_host.owner.run_until(lambda: take.task.computed == 7)
        with monkeypatch.context() as patches:
            patches.setattr(norm, "eps", 1.0)
            return take.frames()

    assert np.array_equal(render(helper), render())
    helper.wait_for_ending()


def test_a_helper_that_compiles_is_not_waited_for(wan_host, helper, alone, monkeypatch):
    take = wan_host.start(helper, **EXACT)
    wan_host.run_until_helped(take)
    compiled = threading.Event()

    def compile_slowly(layer, inputs):
        torch._dynamo.callback_handler.run_start_callbacks(None)
        compiled.wait()

    monkeypatch.setattr(executor, "LEAST_WAIT", 3600)
    with helper.harness.pipeline.transformer.proj_out.register_forward_pre_hook(compile_slowly):
        try:
            assert np.array_equal(take.frames(), alone)
        finally:
            compiled.set()
        helper.wait_for_ending()
