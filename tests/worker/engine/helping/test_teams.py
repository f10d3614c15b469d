"""More helpers divide each call's tokens. Teams form, break and form again while the job goes on."""

import numpy as np
import pytest
from diffusers import LayerSkipConfig, SkipLayerGuidance

from farm_worker.engine.helping import executor, group_member
from farm_worker.protocol import StopHelping
from farm_worker.speed.sequence.errors import SplitFailed
from tests.support import tiny
from tests.support.harness import until

GUIDED = {"prompt": "a red circle", "width": 48, "height": 48, "num_frames": 5, "num_inference_steps": 16}
UNGUIDED = GUIDED | {"guidance_scale": 1}


@pytest.fixture(autouse=True)
def groups_form_between_calls(monkeypatch):
    """These calls are so short that a job could otherwise end first."""
    launch = executor.HelpedExecutor.launch

    def launch_and_wait(self, call, *, replayable):
        launched = launch(self, call, replayable=replayable)
        if teamed := self._planner._teamed:
            until(lambda: teamed.is_formed or teamed.was_disturbed, every=0.002)
        return launched

    monkeypatch.setattr(executor.HelpedExecutor, "launch", launch_and_wait)


@pytest.fixture(scope="module")
def helpers(wan_host, helper):
    return [helper, wan_host.add_helper(), wan_host.add_helper()]


@pytest.fixture(scope="module")
def unguided(wan_host):
    return wan_host.owner.render(**UNGUIDED).astype(int)


def assert_within_rounding(take, wanted):
    assert np.abs(take.frames() - wanted).max() <= 1


def test_a_helper_shares_the_tokens_of_a_steps_only_call(wan_host, helper, unguided):
    take = wan_host.start(helper, **UNGUIDED)
    assert_within_rounding(take, unguided)
    assert take.metrics().helpers == [helper.name]
    helper.wait_for_ending()


def test_exact_wants_only_a_helper_for_its_other_call(wan_host):
    for request, wanted in [(GUIDED, 1), (UNGUIDED, 0)]:
        take = wan_host.start(**request, quality="exact")
        wan_host.owner.run_until(lambda take=take: take.task.computed == 3)
        assert wan_host.wish(take).wanted == wanted
        take.stop()


def test_the_number_of_gpus_goes_up_and_down_within_a_job(wan_host, helpers):
    wanted = wan_host.owner.render(**GUIDED).astype(int)
    take = wan_host.start(**GUIDED)
    wan_host.owner.run_until(lambda: wan_host.wish(take).wanted)
    for count, helper in enumerate(helpers, start=1):
        wan_host.join(helper, take)
        wan_host.run_until_helped(take, count)
    for count, helper in zip((2, 1), helpers, strict=False):
        helper.obey(StopHelping())
        wan_host.run_until_helped(take, count)

    assert_within_rounding(take, wanted)
    assert take.metrics().max_gpus == 4
    helpers[-1].wait_for_ending()


@pytest.mark.slow
def test_two_teams_take_half_the_rows_each(host_of, tmp_path):
    host = host_of(tiny.saved(tiny.ltx, tmp_path / "model"))
    request = {"prompt": "a red circle", "width": 96, "height": 96, "num_frames": 9, "num_inference_steps": 6}
    wanted = host.owner.render(**request).astype(int)
    take = host.start(*[host.add_helper() for _ in range(3)], **request)
    assert_within_rounding(take, wanted)
    assert take.metrics().max_gpus == 4


def test_a_rank_that_freezes_costs_one_wait_and_may_come_back(wan_host, helper, unguided, monkeypatch):
    take = wan_host.start(helper, **UNGUIDED)
    wan_host.run_until_helped(take)
    computed = take.task.computed
    with helper.frozen(), monkeypatch.context() as patches:
        patches.setattr(executor, "LEAST_WAIT", 0.05)
        wan_host.owner.run_until(lambda: take.task.computed == computed + 3)
        assert take.task.help.helpers == ()
    wan_host.run_until_helped(take)
    assert_within_rounding(take, unguided)
    helper.wait_for_ending()


def test_a_rank_that_raises_inside_a_call_leaves_and_the_owner_computes_it(wan_host, helper, unguided, monkeypatch):
    take = wan_host.start(helper, **UNGUIDED)
    wan_host.run_until_helped(take)
    monkeypatch.setattr(helper.harness.pipeline.transformer.blocks[1].ffn, "forward", lambda states: 1 / 0)
    assert_within_rounding(take, unguided)
    assert helper.wait_for_ending().lasting


def test_groups_that_never_form_are_given_up(wan_host, helper, unguided, monkeypatch):
    def refuse(*args, **kwargs):
        raise SplitFailed("No transport.")

    monkeypatch.setattr(group_member, "Group", refuse)
    take = wan_host.start(helper, **UNGUIDED)
    assert np.array_equal(take.frames(), unguided)
    assert take.metrics().max_gpus == 1
    helper.wait_for_ending()


@pytest.mark.slow
def test_a_call_for_which_a_guider_hooks_the_denoiser_runs_on_the_owner_alone(host_of, tmp_path):
    host = host_of(tiny.saved(tiny.modular_wan, tmp_path / "model"))
    layers = LayerSkipConfig([1], fqn="blocks", skip_attention=False)
    from_halfway = {"skip_layer_guidance_start": 0.5, "skip_layer_guidance_stop": 1}
    guider = SkipLayerGuidance(**from_halfway, skip_layer_guidance_scale=50, skip_layer_config=layers)
    host.owner.pipeline.update_components(guider=guider)
    request = GUIDED | {"num_inference_steps": 8}
    wanted = host.owner.render(**request).astype(int)
    take = host.start(host.add_helper(), host.add_helper(), **request)
    assert_within_rounding(take, wanted)
    assert take.metrics().max_gpus == 3
    assert take.metrics().computed_calls > 2 * 8
