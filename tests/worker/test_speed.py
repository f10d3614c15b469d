"""Each quicker path gives the stock result, or nearly; and a path that fails is left, with a note."""

import numpy as np
import pytest
import torch
from diffusers import WanTransformer3DModel
from diffusers.models.autoencoders.autoencoder_kl_wan import WanRMS_norm
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from farm.spec.card import Options
from farm_worker.calls.batch_sizer import BatchSizer
from farm_worker.calls.job_thread import Finished
from farm_worker.calls.seam import Pause
from farm_worker.speed import fp8, kernels, regions, wan
from farm_worker.speed.decoder import Decoder
from farm_worker.speed.echo import Echo
from farm_worker.speed.means import Means
from farm_worker.speed.rewrites import Kernels, rewrite
from farm_worker.speed.step_cache import computed_steps
from tests.support import clips, tiny

PROMPT = "a red circle moving left"


@kernels.flash.register_kernel("cpu")
def _flash_on_a_cpu(query, key, value, scale, *units):
    """The same sums from the same rounded inputs, so that all around the GPU's kernel can be tested without one."""
    heads = [part.float() for part in (query, key, value)]
    for part, unit in zip(heads, units, strict=False):
        part *= 1 if unit is None else unit[:, None, :, None]
    wide = functional.scaled_dot_product_attention(*(part.transpose(1, 2) for part in heads), scale=scale)
    return wide.transpose(1, 2).bfloat16().contiguous()


def error(found, wanted):
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())


def in_fp8(inputs, weight, bias=None, bound=None):
    return fp8.linear(*fp8.quantize(inputs, fp8.largest(inputs) if bound is None else bound), weight, bias)


def rewritten(model, allowed, *args, **kwargs):
    """Its output with the rewrites but no compiler behind them, and the code that they left."""
    code = []

    def backend(module, inputs):
        rewrite(module, allowed)
        code.append(module.code)
        return module

    with torch.no_grad():
        return torch.compile(model, backend=backend, fullgraph=True)(*args, **kwargs)[0], "".join(code)


def test_a_rewritten_transformer_is_as_near_to_single_precision_as_the_stock_one():
    torch.manual_seed(0)
    model = WanTransformer3DModel(num_attention_heads=1, attention_head_dim=64, ffn_dim=64, num_layers=1, text_dim=8)
    video, step, text = torch.randn(1, 16, 8, 32, 32), torch.tensor([500]), torch.randn(1, 4, 8)
    with torch.no_grad():
        truth = model(video, step, text)[0]
        halved = model.bfloat16(), video.bfloat16(), step, text.bfloat16()
        stock = model(*halved[1:])[0]
    found, code = rewritten(model, Kernels(flash=True), *halved[1:], return_dict=False)
    assert all(sign in code for sign in ("farm.flash", "<< 16", ".sigmoid()", ".rsqrt()"))
    assert error(found, truth) < 1.1 * error(stock, truth) < 0.02


def test_a_rewritten_unet_gives_the_stock_result():
    unet, arguments = tiny.stable_diffusion().unet, (torch.randn(2, 4, 8, 12) + 3, torch.ones(2), torch.randn(2, 3, 16))
    found, code = rewritten(unet, Kernels(), *arguments, return_dict=False)
    assert "repeat_interleave" in code
    assert error(found, unet(*arguments)[0].detach()) < 1e-5


@pytest.mark.parametrize("outliers", ["none", "channels", "tokens", "weights"])
def test_an_fp8_layer_is_as_accurate_on_every_token_with_outliers_as_without(outliers):
    torch.manual_seed(0)
    inputs, weight = torch.randn(1, 32, 256), torch.randn(64, 256) / 16
    inputs[..., :3] *= 100 if outliers == "channels" else 1
    inputs[:, 0] *= 1e6 if outliers == "tokens" else 1
    weight[0, 0] *= 300 if outliers == "weights" else 1
    found, wanted = in_fp8(inputs, weight)[0, :, 1:], (inputs @ weight.T)[0, :, 1:]
    assert max(map(error, found, wanted)) < 0.06


@pytest.mark.parametrize("outliers", ["none", "ignored channels", "rows", "aligned", "bias"])
def test_the_bound_on_a_gelu_holds_and_costs_fp8_no_accuracy(outliers):
    torch.manual_seed(0)
    inputs, first, second = torch.randn(1, 8, 1024), torch.randn(512, 1024) / 32, torch.randn(32, 512)
    bias = torch.randn(512) * (1000 if outliers == "bias" else 1) - 1
    if outliers == "ignored channels":
        inputs[..., :4], first[:, :4] = 200, 0
    first[:4] *= 10 if outliers == "rows" else 1
    inputs[0, 0] = first[first.norm(dim=1).argmax()] * 1e4 if outliers == "aligned" else inputs[0, 0]
    hidden = functional.gelu(in_fp8(inputs, first, bias))
    bounds = fp8.most_from_linear(inputs, first, bias), fp8.largest(hidden)
    loose, tight = (error(in_fp8(hidden, second, None, bound), hidden @ second.T) for bound in bounds)
    assert (bounds[0] >= bounds[1]).all()
    assert loose < 1.25 * tight < 0.06


def test_a_block_that_joins_two_branches_is_near_the_stock_one_in_fp8_and_without():
    torch.manual_seed(0)
    block = FluxSingleTransformerBlock(1024, 8, 128, mlp_ratio=1).bfloat16()
    arguments = [torch.randn(shape).bfloat16() for shape in [(1, 8, 1024), (1, 4, 1024), (1, 1024)]]
    wanted, (found, code) = block(*arguments)[0].detach(), rewritten(block, Kernels(), *arguments)
    assert "slice(1024, 2048" in code
    assert error(found, wanted) < 0.003
    found, code = rewritten(block, Kernels(fp8_linear=True), *arguments)
    assert [code.count(sign) for sign in ("farm.linear_fp8", "float8_e4m3fn", "farm.longest_row")] == [5, 2, 1]
    assert 0 < error(found, wanted) < 0.01


def test_fp8_takes_a_layers_bound_only_if_nothing_changed_its_output_in_place():
    wan_model = WanTransformer3DModel(num_attention_heads=8, ffn_dim=1024, num_layers=1, text_dim=8).bfloat16()
    call = torch.randn(1, 16, 1, 4, 4).bfloat16(), torch.ones(1), torch.randn(1, 4, 8).bfloat16()
    assert "farm.longest_row" in rewritten(wan_model, Kernels(fp8_linear=True), *call, return_dict=False)[1]
    layer, tokens = wan_model.blocks[0].attn1.to_q, torch.randn(1, 4, 1024).bfloat16()

    def magnified(tokens):
        (hidden := layer(tokens)).mul_(1000)
        return layer(functional.gelu(hidden))

    assert error(rewritten(magnified, Kernels(fp8_linear=True), tokens)[0], magnified(tokens)[0].detach()) < 0.1


@pytest.mark.parametrize("outliers", ["none", "channels", "shift", "tokens"])
def test_fp8_attention_is_as_accurate_with_outliers_as_without(outliers):
    query, key, value = torch.randn(3, 1, 1024, 1, 128, generator=torch.Generator().manual_seed(0))
    for heads in (query, key, value):
        heads[..., :3] *= 8 if outliers == "channels" else 1
    for heads in (key, value):
        heads[..., :4] += 30 if outliers == "shift" else 0
    value[:, 1::100] *= 3000 if outliers == "tokens" else 1
    scale = 2 / float((query[0, :, 0] @ (key - key.mean(1))[0, :, 0].T).std())
    heads = [part.bfloat16() for part in (query, key, value)]
    wanted, centre = kernels.flash(*heads, scale), value.mean(1) * (outliers == "shift")
    assert error(fp8.attention(*heads, scale, 128) - centre, wanted - centre) < 0.1


@pytest.mark.parametrize("build", [tiny.wan, tiny.stable_diffusion])
def test_the_half_precision_decoder_is_close_and_gives_way_when_it_overflows(build):
    torch.manual_seed(0)
    pipeline, notes = build(), []
    vae, means = pipeline.vae, Means(False, Kernels(), None, steady=True)
    latents = torch.randn((1, 16, 2, 4, 4) if build is tiny.wan else (1, 4, 8, 8))
    decode = Decoder(vae, pipeline, Options(), means, notes.append).stand_in(stock=False).decode
    with torch.no_grad():
        assert 0 < error(decode(latents)[0], vae.decode(latents)[0]) < 0.01
        assert not notes
        assert torch.equal(decode(latents * 1e6)[0], vae.decode(latents * 1e6)[0])
    assert "overflowed" in notes[0]


def test_wans_vae_decodes_the_same_with_fewer_copies():
    vae, latents = tiny.wan().vae, torch.randn(1, 16, 4, 4, 4, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        wanted = vae.decode(latents)[0]
        wan.spare_copies(vae)
        assert error(vae.decode(latents)[0], wanted) < 1e-3


def test_a_job_decodes_while_the_others_next_call_is_in_flight(demo, monkeypatch):
    launch, during = demo.resident.model.launch, []

    def watched(call, short):
        land, before = launch(call, short), brief.task.state

        def landing():
            during.append((type(before), type(brief.task.state)))
            return land()

        return landing

    monkeypatch.setattr(demo.resident.model, "launch", watched)
    monkeypatch.setattr(demo.resident.pace, "is_short", lambda size: True)
    brief, long = (demo.start(prompt=PROMPT, num_inference_steps=steps) for steps in (2, 6))
    assert (brief.finish(), long.finish()) == (None, None)
    assert (Pause, Finished) in during


@given(st.integers(1, 1000), st.none() | st.floats(0.1, 1))
def test_the_step_cache_keeps_to_its_budget_and_computes_both_ends(steps, share):
    computed = computed_steps(steps, share)
    assert computed <= set(range(steps))
    assert {0, min(1, steps - 1), steps - 1} <= computed
    assert len(computed) == min(steps, max(3, round(share * steps)) if share else max(10, round(0.45 * steps)))


def test_fast_skips_what_it_says_beside_other_jobs_and_after_a_crash(demo):
    job = {"prompt": PROMPT, "num_inference_steps": 20, "quality": "fast", "compute_share": 0.5}
    take = demo.start(**job)
    frames, metrics = take.frames(), take.metrics()
    assert (metrics.computed_calls, metrics.cached_calls) == (20, 20)
    assert clips.meaning(frames) == ("red", "left")
    assert np.abs(frames.astype(int) - demo.render(prompt=PROMPT, num_inference_steps=20)).mean() < 2

    resumed = demo.start(take.chunks()[:11], **job)
    assert np.array_equal(resumed.frames(), frames)
    assert (resumed.task.replayed, resumed.task.computed) == (11, 9)
    other, again = demo.start(**job | {"prompt": "blue", "num_inference_steps": 14}), demo.start(**job)
    assert np.abs(again.frames().astype(int) - frames).max() <= 2
    assert other.task.max_batch == 2


@pytest.mark.parametrize("shape", [(1, 6, 1, 3, 4), (2, 6, 4, 3, 5), (3, 6, 4, 5)])
def test_a_norm_over_channels_is_the_same_on_a_list_of_positions(shape):
    norm, pictures = WanRMS_norm(6, images=len(shape) == 4), torch.randn(shape)
    torch.nn.init.normal_(norm.gamma)
    assert torch.allclose(regions._by_position(norm, pictures), norm(pictures), atol=1e-6)


def test_only_a_calls_first_attention_is_reused_and_only_for_equal_inputs():
    echo, attended = Echo(), []
    one, other = torch.randn(2, 4, 8).bfloat16()
    for heads in (one, one, one, other):
        echo.listening = True
        for _ in range(2):
            output = echo(lambda heads=heads: attended.append(1) or heads * 2, [heads], None)
            assert torch.equal(output, heads * 2)
            output.zero_()
    assert len(attended) == 7


def test_a_prompt_is_encoded_once(demo):
    calls = []
    demo.resident.variants[0].pipeline.text_encoder.encoder.register_forward_hook(lambda *_: calls.append(1))
    first, again, _ = (demo.render(prompt=words, num_inference_steps=1) for words in (PROMPT, PROMPT, "blue"))
    assert np.array_equal(first, again)
    assert len(calls) == 3  # two prompts, and the empty one for guidance


def test_jobs_are_stacked_only_while_that_measures_faster():
    pace = BatchSizer(16, compiled=True)
    for size, alone, each_of_four in [("light", 0.01, 0.004), ("flat", 0.01, 0.01), ("heavy", 0.08, 0.08)]:
        pace.observe(size, 1, alone)
        assert pace.batch_size(size) == (1 if size == "heavy" else 16)
        for _ in range(20):
            pace.observe(size, 4, 4 * each_of_four)
        assert pace.batch_size(size) == (16 if size == "light" else 1)
    for _ in range(256):
        pace.observe("flat", 1, 0.01)
    assert pace.batch_size("flat") == 16


@tiny.needs_compiler
def test_a_failing_compiler_means_an_eager_render_and_a_note(studio_of):
    from torch._inductor import config

    engine_harness, folder = studio_of(tiny.flux, compile="on")
    job = {"prompt": "red", "num_inference_steps": 2, "seed": 0, "width": 32, "height": 32}
    with config.patch({"cpp.cxx": (None, "/bin/false"), "force_disable_caches": True}):
        take = engine_harness.start(**job)
        assert np.array_equal(take.frames(), clips.plain(folder, **job))
    assert not take.metrics().compiled
    assert "compiling failed" in engine_harness.notes()[0]
