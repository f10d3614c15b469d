"""Where compiling fails and the stock path works, only those calls run uncompiled, and only for a while."""

import numpy as np
import pytest
import torch

from farm.spec.errors import InvalidRequest
from farm_worker.speed import fallback, regions
from tests.support import clips, tiny

JOB = {"prompt": "red", "num_inference_steps": 2, "seed": 0, "width": 32, "height": 32}


@pytest.fixture
def failing_tokens(monkeypatch):
    """A set of token counts, on which a stand-in for the compiler fails."""
    counts = set()

    def compile_block(block, recipe):
        def run(*args, **kwargs):
            if kwargs["hidden_states"].shape[1] in counts:
                raise RuntimeError("no kernel for that")
            return block._call_impl(*args, **kwargs)

        return run

    monkeypatch.setattr(regions, "_compile", compile_block)
    return counts


def tokens_of(harness, side):
    return (side // harness.pipeline.vae_scale_factor // 2) ** 2


def runs_compiled(harness, side):
    take = harness.start(**JOB | {"width": side, "height": side})
    assert take.finish() is None
    return take.metrics().compiled


def test_a_size_that_fails_to_compile_costs_other_sizes_nothing_and_is_tried_again(
    harness_of,
    failing_tokens,
    monkeypatch,
):
    harness, _ = harness_of(tiny.flux, compile="on")
    failing_tokens.add(tokens_of(harness, 16))
    assert not runs_compiled(harness, 16)
    assert runs_compiled(harness, 32)
    assert "no kernel for that" in harness.notes()[0]

    failing_tokens.clear()
    assert not runs_compiled(harness, 16)
    monkeypatch.setattr(fallback, "RETRY_SECONDS", 0)
    assert runs_compiled(harness, 16)


def test_many_failures_pause_compiling_but_not_the_code_that_works(harness_of, failing_tokens):
    harness, _ = harness_of(tiny.flux, compile="on")
    assert runs_compiled(harness, 184)
    for side in (192, 200, 208):  # their verdict is that of the first
        failing_tokens.add(tokens_of(harness, side))
        assert not runs_compiled(harness, side)
    assert not runs_compiled(harness, 216)
    assert runs_compiled(harness, 184)


def test_a_call_that_fails_on_the_stock_path_too_changes_nothing(harness_of, failing_tokens):
    harness, _ = harness_of(tiny.flux, compile="on")
    for channels in range(5, 9):
        wrong = {"latents": {"latents": torch.ones(1, tokens_of(harness, 32), channels)}}
        assert isinstance(harness.start(**JOB, inputs=wrong).finish(), InvalidRequest)
    assert runs_compiled(harness, 32)
    assert harness.notes() == []


@pytest.mark.slow
@tiny.needs_compiler
def test_a_failing_compiler_means_an_eager_render_and_a_note(harness_of):
    from torch._inductor import config

    harness, folder = harness_of(tiny.flux, compile="on")
    with config.patch({"cpp.cxx": (None, "/bin/false"), "force_disable_caches": True}):
        take = harness.start(**JOB)
        assert np.array_equal(take.frames(), clips.plain(folder, **JOB))
    assert not take.metrics().compiled
    assert "failed where the stock path works" in harness.notes()[0]
