"""Loading a model in each way that an admin can ask for, and what its card then says."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from diffusers import (
    AutoencoderKL,
    DiffusionPipeline,
    EulerDiscreteScheduler,
    PipelineQuantizationConfig,
    TorchAoConfig,
)
from safetensors.torch import load_file

from farm.spec.errors import InvalidRequest
from farm_worker import protocol
from farm_worker.runners.runner import InvalidModel
from tests.support import clips, tiny
from tests.support.engine_harness import lora

pytestmark = pytest.mark.slow

JOB = {"prompt": "red", "num_inference_steps": 3, "width": 32, "height": 32, "seed": 0}
VIDEO = JOB | {"num_frames": 5}
PHOTO = np.zeros((1, 32, 32, 3), np.uint8)


def test_a_standard_folder_loads_as_the_class_that_is_named(harness_of):
    harness, folder = harness_of(tiny.wan, pipeline="WanModularPipeline")
    assert harness.card.pipeline == "WanModularPipeline"
    guided = [harness.render(**VIDEO, guidance_scale=scale) for scale in (2, 9)]
    assert not np.array_equal(*guided)
    with pytest.raises(InvalidModel, match="Did you mean 'WanPipeline'"):
        harness.load("typo", folder, pipeline="WanPipelin")


def test_the_request_overrides_the_models_default_which_overrides_the_pipelines(harness_of):
    solver = {"name": "EulerDiscreteScheduler", "config": {"use_karras_sigmas": True}}
    harness, folder = harness_of(tiny.stable_diffusion, scheduler=solver, defaults={"guidance_rescale": 0.9})
    stock = clips.pipeline(str(folder))
    stock.scheduler = EulerDiscreteScheduler.from_config(stock.scheduler.config, use_karras_sigmas=True)
    for params, rescale in [({}, 0.9), ({"guidance_rescale": 0.1}, 0.1)]:
        wanted = clips.plain(folder, **JOB, guidance_rescale=rescale)
        assert np.array_equal(harness.render(**JOB, params=params, quality="exact"), wanted)


def test_flow_shift_is_one_jobs_own(harness_of):
    harness, folder = harness_of(tiny.wan)
    shifted = harness.start(**VIDEO, params={"flow_shift": 9}, quality="exact")
    usual = harness.start(**VIDEO, quality="exact")
    assert np.array_equal(usual.frames(), clips.plain(folder, **VIDEO))
    stock = clips.pipeline(str(folder))
    stock.scheduler = stock.scheduler.from_config(stock.scheduler.config, flow_shift=9)
    assert np.array_equal(shifted.frames(), clips.plain(folder, **VIDEO))


def test_the_shift_is_that_of_the_scheduler_in_use(harness_of):
    harness, _ = harness_of(tiny.wan, scheduler={"name": "FlowMatchEulerDiscreteScheduler", "config": {"shift": 2.0}})
    assert harness.card.parameters["flow_shift"].default == 2
    assert not np.array_equal(harness.render(**VIDEO), harness.render(**VIDEO, params={"flow_shift": 9}))


NO_EFFECT = {
    tiny.flux: [
        ({"negative_prompt": "blue"}, "unless params.true_cfg_scale is above 1"),
        ({"params": {"negative_prompt_2": "blue"}}, "unless params.true_cfg_scale is above 1"),
        ({"params": {"true_cfg_scale": 4}}, "without negative_prompt"),
        ({"guidance_scale": 2}, "no effect on model"),
        ({"params": {"strength": 0.5}}, "without inputs.image"),
        ({"inputs": {"mask_image": PHOTO}}, "without inputs.image"),
        ({"inputs": {"ip_adapter_image": PHOTO}}, "no such input"),
    ],
    tiny.z_image: [
        ({"negative_prompt": "blue", "guidance_scale": 0}, "unless guidance_scale is above 0"),
    ],
    tiny.wan_two_experts: [
        ({"params": {"guidance_scale_2": 4}, "guidance_scale": 1}, "guidance_scale is above 1"),
    ],
}


@pytest.mark.parametrize("build", NO_EFFECT)
def test_what_would_have_no_effect_is_refused(harness_of, build):
    harness, _ = harness_of(build)
    for asked, cause in NO_EFFECT[build]:
        with pytest.raises(InvalidRequest, match=cause):
            harness.start(**JOB, **asked)
    guided = {"params": {"true_cfg_scale": 2}} if build is tiny.flux else {"guidance_scale": 2}
    job = (VIDEO if harness.card.motion else JOB) | guided
    assert not np.array_equal(*(harness.render(**job, negative_prompt=text) for text in ("blue", "green square")))


def test_a_sibling_has_its_own_defaults_unless_the_model_sets_them(harness_of):
    harness, folder = harness_of(tiny.sdxl)
    harness.load("set", folder, defaults={"guidance_scale": 6})
    hole = PHOTO.copy()
    hole[:, 12:20, 12:20] = 255
    masked = {"inputs": {"image": PHOTO, "mask_image": hole}}
    takes = [harness.start(**JOB, **more) for more in ({}, masked, masked | {"model": "set"})]
    assert [take.start.request.guidance_scale for take in takes] == [5, 7.5, 6]

    [cropped] = harness.render(**JOB, **masked, params={"padding_mask_crop": 2})
    assert cropped[12:20, 12:20].any()
    assert not cropped[:8].any()


def test_a_decode_that_fails_leaves_the_vae_as_it_was(harness_of, monkeypatch):
    harness, _ = harness_of(tiny.sdxl, component_dtypes={"vae": "float16"})
    decode = Mock(side_effect=MemoryError)
    monkeypatch.setattr(AutoencoderKL, "decode", decode)
    assert isinstance(harness.start(**JOB, quality="exact").finish(), MemoryError)
    assert decode.call_args.args[0].dtype == torch.float32
    assert harness.pipeline.vae.dtype == torch.float16


def test_embeddings_go_in_and_latents_pass_from_a_base_model_to_a_refiner(harness_of):
    harness, folder = harness_of(tiny.sdxl)
    stock = clips.pipeline(str(folder))
    with torch.no_grad():
        text, _, pooled, _ = stock.encode_prompt("red")
    inputs = {
        "prompt_embeds": {"anything": text},
        "pooled_prompt_embeds": {"pooled_prompt_embeds": pooled, "more": text.clone()},
    }
    embedded = harness.render(**JOB | {"prompt": None}, inputs=inputs, quality="exact")
    assert np.array_equal(embedded, clips.plain(folder, **JOB))

    wrong = harness.start(
        **JOB | {"prompt": None},
        inputs=inputs | {"prompt_embeds": {"x": torch.ones(1, 16, 7)}},
    ).finish()
    assert isinstance(wrong, InvalidRequest)
    assert wrong.message.startswith("inputs.prompt_embeds")

    base = harness.start(**JOB, params={"denoising_end": 0.6}, format="latents", quality="exact")
    latents = load_file(base.file())
    wanted = stock(
        **{k: v for k, v in JOB.items() if k != "seed"},
        denoising_end=0.6,
        output_type="latent",
        generator=torch.Generator().manual_seed(0),
    )
    assert torch.equal(latents["latents"], wanted.images)


def test_a_block_cache_acts_on_fast_jobs_and_is_gone_after_a_cancel(harness_of):
    harness, folder = harness_of(tiny.wan, block_cache={"name": "FirstBlockCacheConfig", "config": {"threshold": 9}})
    cached = harness.render(**VIDEO, quality="fast")
    cancelled = harness.start(**VIDEO, quality="fast")
    waiting = harness.start(**VIDEO, quality="exact", priority=-1)
    harness.run_until(lambda: cancelled.task.computed == 3)
    cancelled.stop()
    assert np.array_equal(waiting.frames(), clips.plain(folder, **VIDEO))
    assert not np.array_equal(cached, waiting.frames())
    assert np.array_equal(cached, harness.render(**VIDEO, quality="fast"))


def test_a_missing_attention_backend_is_reported_and_tiling_spares_exact(harness_of):
    harness, folder = harness_of(tiny.stable_diffusion, attention="sage", vae_tiling=True)
    job = JOB | {"width": 64, "height": 64}
    assert "Not using the attention backend sage" in harness.notes()[0]
    assert not np.array_equal(harness.render(**job), clips.plain(folder, **job))
    assert np.array_equal(harness.render(**job, quality="exact"), clips.plain(folder, **job))


def test_a_chosen_attention_backend_serves_all_but_exact(harness_of):
    harness, folder = harness_of(tiny.flux, attention="_native_math")
    processor = harness.pipeline.transformer.transformer_blocks[0].attn.processor
    assert np.abs(harness.render(**JOB).astype(int) - clips.plain(folder, **JOB)).max() <= 1
    assert processor._attention_backend == "_native_math"
    assert harness.notes() == []
    assert np.array_equal(harness.render(**JOB, quality="exact"), clips.plain(folder, **JOB))


def test_a_quantized_denoiser_is_diffusers_own_and_takes_a_lora(harness_of, tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig

    choice = {"name": "TorchAoConfig", "config": {"quant_type": {"name": "Int8WeightOnlyConfig"}}}
    harness, folder = harness_of(tiny.flux, quantization={"transformer": choice})
    config = PipelineQuantizationConfig(quant_mapping={"transformer": TorchAoConfig(Int8WeightOnlyConfig())})
    stock = DiffusionPipeline.from_pretrained(folder, dtype=torch.float32, quantization_config=config)
    wanted = stock("red", num_inference_steps=3, width=32, height=32, generator=torch.Generator().manual_seed(0)).images
    file = lora(tiny.lora_file(tmp_path / "style.safetensors", {"transformer": stock.transformer}))
    assert not np.array_equal(harness.render(**JOB, loras=[file]), wanted)
    harness.engine.obey(protocol.Sleep())
    assert np.array_equal(harness.render(**JOB, quality="exact"), wanted)
    assert not np.array_equal(clips.plain(folder, **JOB), wanted)


def test_a_prompt_is_encoded_once(demo):
    encodings = []
    demo.pipeline.text_encoder.encoder.register_forward_hook(lambda *_: encodings.append(1))
    first = demo.render(prompt="red", num_inference_steps=1)
    again = demo.render(prompt="red", num_inference_steps=1)
    demo.render(prompt="blue", num_inference_steps=1)
    assert np.array_equal(first, again)
    assert len(encodings) == 3  # two prompts, and the empty one for guidance
