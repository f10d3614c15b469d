"""A split call gives what an unsplit one gives, in every family and on any number of ranks, or is refused."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from peft import LoraConfig

from farm_worker.speed import streaming
from farm_worker.speed.recipe import STOCK
from farm_worker.speed.sequence import plan
from farm_worker.speed.sequence.errors import SplitFailed
from farm_worker.speed.sequence.launcher import Split
from farm_worker.speed.sequence.shares import even_shares, token_shares
from farm_worker.speed.verifying.trials import distance
from tests.support import split_calls
from tests.support.split_calls import CPU, LOSSLESS

ROUNDING = 1e-5


@pytest.mark.parametrize(
    "build",
    [
        split_calls.wan,
        split_calls.wan_with_a_prompt_as_long_as_a_share,
        split_calls.wan_with_timesteps_by_token,
        split_calls.wan_from_a_picture,
        split_calls.ltx,
        split_calls.ltx_from_a_picture,
        split_calls.ltx_2,
        split_calls.ltx_2_from_a_picture,
        split_calls.flux,
        split_calls.flux_2,
        split_calls.qwen_image,
        split_calls.helios,
    ],
)
def test_any_number_of_ranks_agrees_with_one_and_leaves_the_model_as_it_was(ranks_of, build):
    ranks, call = ranks_of(build)
    wanted = ranks.unsplit(call)
    for size in (2, 4, 3):
        assert ranks.owner.can_split(call, size)
        for future in ranks.launch(call, Split(LOSSLESS, size)):
            assert distance(future.result().output(), wanted) < ROUNDING
        assert ranks.sent_bytes
    assert distance(ranks.unsplit(call), wanted) == 0


def test_shares_cover_everything_and_no_two_ends_have_as_many_tokens():
    for ranks in range(2, 9):
        for count in range(ranks + 1, 100):
            shares = token_shares(count, ranks)
            assert sum(shares) == sum(even_shares(count, ranks)) == count
            assert 0 < shares[0] < shares[-1] <= min(shares) + 2


def test_a_rank_computes_only_its_share_and_cross_attention_exchanges_nothing(ranks_of):
    ranks, call = ranks_of(split_calls.wan_with_a_prompt_as_long_as_a_share)
    tokens = []
    ranks.models[1].blocks[1].ffn.register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[1]))
    ranks.launch(call, Split(LOSSLESS, 2))
    assert tokens == [23]

    heads_of_tokens = 22 * 2 + 23 * 1  # what each rank sends of a query, a key, a value or an output
    in_blocks = 2 * 4 * heads_of_tokens * 12
    gathered = 45 * 64
    assert ranks.sent_bytes == call.rows * (in_blocks + gathered) * torch.float32.itemsize


def test_unmerged_loras_and_streamed_blocks_are_split_too(ranks_of, monkeypatch):
    class Copier:
        def upload(self, weights):
            return [weight.clone() for weight in weights]

    def build():
        model, arguments = split_calls.wan()
        model.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
        return model, arguments

    monkeypatch.setattr(streaming, "uploader_for", lambda device: Copier())
    ranks, call = ranks_of(build)
    wanted = ranks.unsplit(call)
    for model in ranks.models:
        streaming.Streamer(CPU, keeps=False).add(list(model.blocks), denoiser=model)
    assert distance(ranks.launch(call, Split(LOSSLESS, 2))[0].result().output(), wanted) < ROUNDING


def test_what_cant_be_split_is_refused_beforehand(ranks_of):
    ranks, call = ranks_of(partial(split_calls.qwen_image, text_tokens=3))
    assert ranks.owner.can_split(call, 2)
    assert ranks.owner.plan_split(call, 3) is None
    assert not ranks.owner.can_split(call.with_arguments(attention_kwargs={"cache": object()}), 2)
    for recipe in (STOCK, replace(LOSSLESS, block_cache=True)):
        ranks.owner.prepare(recipe)
        assert not ranks.owner.can_split(call, 2)

    ranks, call = ranks_of(partial(split_calls.helios, is_amplify_history=True))
    assert not ranks.owner.can_split(call, 2)


def test_the_first_call_of_a_kind_is_checked_once_for_any_number_of_ranks(ranks_of):
    ranks, call = ranks_of(split_calls.wan)
    assert ranks.owner.plan_split(call, 2).is_checked
    assert distance(ranks.split(call, 2).output(), ranks.unsplit(call)) == 0
    [verdict] = ranks.verdicts
    assert [(check.speed_up, check.kept) for check in verdict.checks] == [("split_tokens", True)]
    assert not ranks.owner.plan_split(call, 4).is_checked
    assert ranks.owner.plan_split(call.with_arguments(timestep=torch.rand(2, 45)), 2).is_checked


def test_a_plan_that_gives_wrong_values_is_dropped_and_its_call_is_still_right(ranks_of):
    def build():
        model, arguments = split_calls.wan()
        model.blocks[1].register_forward_hook(lambda _, args, output: output + output.roll(1, dims=1) * 10)
        return model, arguments

    ranks, call = ranks_of(build)
    assert distance(ranks.split(call, 2).output(), ranks.unsplit(call)) == 0
    assert not ranks.owner.can_split(call, 2)
    assert "Tokens split between GPUs, in the transformer: Dropped" in ranks.notes[0]


def test_a_plan_that_raises_is_dropped_only_for_calls_of_that_kind(ranks_of, monkeypatch):
    monkeypatch.setattr(plan, "MENDED_PLANS", {})
    ranks, call = ranks_of(split_calls.ltx_from_a_picture)
    with pytest.raises(SplitFailed):
        ranks.split(call, 2)
    assert not ranks.owner.can_split(call, 2)
    assert "failed where the stock path works" in ranks.notes[0]

    from_text = call.with_arguments(timestep=torch.rand(2))
    ranks.split(from_text, 2)
    assert distance(ranks.split(from_text, 2).output(), ranks.unsplit(from_text)) < ROUNDING


def test_a_call_that_fails_unsplit_too_raises_its_own_error_and_drops_nothing(ranks_of):
    ranks, call = ranks_of(split_calls.wan)
    with pytest.raises(RuntimeError, match="channels"):
        ranks.split(call.with_arguments(hidden_states=torch.randn(2, 5, 3, 6, 10)), 2)
    assert ranks.verdicts == []
