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

from farm.spec.errors import InvalidRequest, SetupError
from farm_worker import protocol
from farm_worker.protocol import Holding, Previewed
from farm_worker.runners.diffusers.memory import least_offload
from tests.support import clips, tiny
from tests.support.engine_harness import lora

JOB = {"prompt": "red", "num_inference_steps": 3, "width": 32, "height": 32, "seed": 0}
VIDEO = JOB | {"num_frames": 5}
PHOTO = np.zeros((1, 32, 32, 3), np.uint8)
GB = 2**30


def test_a_standard_folder_loads_as_the_class_that_is_named(studio_of):
    engine_harness, folder = studio_of(tiny.wan, pipeline="WanModularPipeline")
    assert engine_harness.card.pipeline == "WanModularPipeline"
    guided = [engine_harness.render(**VIDEO, guidance_scale=scale) for scale in (2, 9)]
    assert not np.array_equal(*guided)
    with pytest.raises(SetupError, match="Did you mean 'WanPipeline'"):
        engine_harness.load("typo", folder, pipeline="WanPipelin")


def test_the_request_overrides_the_models_default_which_overrides_the_pipelines(studio_of):
    solver = {"name": "EulerDiscreteScheduler", "config": {"use_karras_sigmas": True}}
    engine_harness, folder = studio_of(tiny.stable_diffusion, scheduler=solver, defaults={"guidance_rescale": 0.9})
    stock = clips.pipeline(str(folder))
    stock.scheduler = EulerDiscreteScheduler.from_config(stock.scheduler.config, use_karras_sigmas=True)
    for params, rescale in [({}, 0.9), ({"guidance_rescale": 0.1}, 0.1)]:
        wanted = clips.plain(folder, **JOB, guidance_rescale=rescale)
        assert np.array_equal(engine_harness.render(**JOB, params=params, quality="exact"), wanted)


def test_flow_shift_is_one_jobs_own(studio_of):
    engine_harness, folder = studio_of(tiny.wan)
    shifted, usual = (
        engine_harness.start(**VIDEO, params=params, quality="exact") for params in ({"flow_shift": 9}, {})
    )
    assert np.array_equal(usual.frames(), clips.plain(folder, **VIDEO))
    stock = clips.pipeline(str(folder))
    stock.scheduler = stock.scheduler.from_config(stock.scheduler.config, flow_shift=9)
    assert np.array_equal(shifted.frames(), clips.plain(folder, **VIDEO))


def test_the_shift_is_that_of_the_scheduler_in_use(studio_of):
    engine_harness, _ = studio_of(
        tiny.wan, scheduler={"name": "FlowMatchEulerDiscreteScheduler", "config": {"shift": 2.0}}
    )
    assert engine_harness.card.parameters["flow_shift"].default == 2
    assert not np.array_equal(engine_harness.render(**VIDEO), engine_harness.render(**VIDEO, params={"flow_shift": 9}))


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
    tiny.z_image: [({"negative_prompt": "blue", "guidance_scale": 0}, "unless guidance_scale is above 0")],
    tiny.wan_two_experts: [({"params": {"guidance_scale_2": 4}, "guidance_scale": 1}, "guidance_scale is above 1")],
}


@pytest.mark.parametrize("build", NO_EFFECT)
def test_what_would_have_no_effect_is_refused(studio_of, build):
    engine_harness, _ = studio_of(build)
    for asked, cause in NO_EFFECT[build]:
        with pytest.raises(InvalidRequest, match=cause):
            engine_harness.start(**JOB, **asked)
    guided = {"params": {"true_cfg_scale": 2}} if build is tiny.flux else {"guidance_scale": 2}
    job = (VIDEO if engine_harness.card.motion else JOB) | guided
    assert not np.array_equal(
        *(engine_harness.render(**job, negative_prompt=text) for text in ("blue", "green square"))
    )


def test_a_sibling_has_its_own_defaults_unless_the_model_sets_them(studio_of):
    engine_harness, folder = studio_of(tiny.sdxl)
    engine_harness.load("set", folder, defaults={"guidance_scale": 6})
    hole = PHOTO.copy()
    hole[:, 12:20, 12:20] = 255
    masked = {"inputs": {"image": PHOTO, "mask_image": hole}}
    takes = [engine_harness.start(**JOB, **more) for more in ({}, masked, masked | {"model": "set"})]
    assert [take.start.request.guidance_scale for take in takes] == [5, 7.5, 6]

    [cropped] = engine_harness.render(**JOB, **masked, params={"padding_mask_crop": 2})
    assert (cropped[12:20, 12:20].any(), cropped[:8].any()) == (True, False)


def test_a_decode_that_fails_leaves_the_vae_as_it_was(studio_of, monkeypatch):
    engine_harness, _ = studio_of(tiny.sdxl, component_dtypes={"vae": "float16"})
    monkeypatch.setattr(AutoencoderKL, "decode", decode := Mock(side_effect=MemoryError))
    assert isinstance(engine_harness.start(**JOB, quality="exact").finish(), MemoryError)
    widened, vae = decode.call_args.args[0].dtype, engine_harness.resident.variants[0].pipeline.vae
    assert (widened, vae.dtype) == (torch.float32, torch.float16)


def test_embeddings_go_in_and_latents_pass_from_a_base_model_to_a_refiner(studio_of):
    engine_harness, folder = studio_of(tiny.sdxl)
    stock = clips.pipeline(str(folder))
    with torch.no_grad():
        text, _, pooled, _ = stock.encode_prompt("red")
    inputs = {
        "prompt_embeds": {"anything": text},
        "pooled_prompt_embeds": {"pooled_prompt_embeds": pooled, "more": text.clone()},
    }
    embedded = engine_harness.render(**JOB | {"prompt": None}, inputs=inputs, quality="exact")
    assert np.array_equal(embedded, clips.plain(folder, **JOB))

    wrong = engine_harness.start(
        **JOB | {"prompt": None}, inputs=inputs | {"prompt_embeds": {"x": torch.ones(1, 16, 7)}}
    ).finish()
    assert isinstance(wrong, InvalidRequest)
    assert wrong.message.startswith("inputs.prompt_embeds")

    base = engine_harness.start(**JOB, params={"denoising_end": 0.6}, format="latents", quality="exact")
    latents = load_file(base.file())
    wanted = stock(
        **{k: v for k, v in JOB.items() if k != "seed"},
        denoising_end=0.6,
        output_type="latent",
        generator=torch.Generator().manual_seed(0),
    )
    assert torch.equal(latents["latents"], wanted.images)


def test_a_block_cache_acts_on_fast_jobs_and_is_gone_after_a_cancel(studio_of):
    engine_harness, folder = studio_of(
        tiny.wan, block_cache={"name": "FirstBlockCacheConfig", "config": {"threshold": 9}}
    )
    cached = engine_harness.render(**VIDEO, quality="fast")
    cancelled, waiting = (
        engine_harness.start(**VIDEO, quality="fast"),
        engine_harness.start(**VIDEO, quality="exact", priority=-1),
    )
    engine_harness.run_until(lambda: cancelled.task.computed == 3)
    cancelled.stop()
    assert np.array_equal(waiting.frames(), clips.plain(folder, **VIDEO))
    assert not np.array_equal(cached, waiting.frames())
    assert np.array_equal(cached, engine_harness.render(**VIDEO, quality="fast"))


def test_a_missing_attention_backend_is_reported_and_tiling_spares_exact(studio_of):
    engine_harness, folder = studio_of(tiny.stable_diffusion, attention="sage", vae_tiling=True)
    job = JOB | {"width": 64, "height": 64}
    assert "Not using the attention backend sage" in engine_harness.notes()[0]
    assert not np.array_equal(engine_harness.render(**job), clips.plain(folder, **job))
    assert np.array_equal(engine_harness.render(**job, quality="exact"), clips.plain(folder, **job))


def test_a_chosen_attention_backend_serves_all_but_exact(studio_of):
    engine_harness, folder = studio_of(tiny.flux, attention="_native_math")
    processor = engine_harness.resident.variants[0].pipeline.transformer.transformer_blocks[0].attn.processor
    assert np.abs(engine_harness.render(**JOB).astype(int) - clips.plain(folder, **JOB)).max() <= 1
    assert (processor._attention_backend, engine_harness.notes()) == ("_native_math", [])
    assert np.array_equal(engine_harness.render(**JOB, quality="exact"), clips.plain(folder, **JOB))


def test_previews_approach_the_result_and_leave_it_as_it_is(demo):
    job = {"prompt": "a green square moving up", "quality": "exact"}
    take = demo.start(**job, previews=3)
    frames = take.frames()
    assert np.array_equal(frames, demo.render(**job))
    shown = [np.load(take.start.workspace.preview(report.number)) for report in take.reports(Previewed)]
    first, second, third = (np.abs(picture.astype(int) - frames[8]).mean() for picture in shown)
    assert 1.5 > third <= second <= first
    assert take.task.computed == 24


def test_an_urgent_job_of_another_model_takes_the_next_turn_and_sleep_loses_nothing(studio_of, tmp_path):
    engine_harness, folder = studio_of(tiny.wan)
    video = engine_harness.start(**VIDEO, quality="exact")
    engine_harness.run_until(lambda: video.task.computed == 2)
    engine_harness.load("other", other := tiny.saved(tiny.flux, tmp_path / "other"))
    urgent = engine_harness.start(**JOB, model="other", priority=1, quality="exact")
    assert np.array_equal(urgent.frames(), clips.plain(other, **JOB))
    assert video.task.computed == 2

    for command in (protocol.Unload("other"), protocol.Sleep()):
        engine_harness.engine.obey(command)
    assert [report for report in engine_harness.reports if isinstance(report, Holding)][-1].models == {"model": "host"}
    assert np.array_equal(video.frames(), clips.plain(folder, **VIDEO))
    assert video.task.computed == 6


@pytest.mark.parametrize(
    ("card_gb", "offload"), [(80, "none"), (32, "none"), (24, "model"), (16, "model"), (12, "group")]
)
def test_wan_5b_is_offloaded_as_little_as_it_must_be(card_gb, offload):
    assert least_offload([int(10.6 * GB), int(9.3 * GB), int(2.6 * GB)], card_gb * GB) == offload


def test_a_quantized_denoiser_is_diffusers_own_and_takes_a_lora(studio_of, tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig

    choice = {"name": "TorchAoConfig", "config": {"quant_type": {"name": "Int8WeightOnlyConfig"}}}
    engine_harness, folder = studio_of(tiny.flux, quantization={"transformer": choice})
    config = PipelineQuantizationConfig(quant_mapping={"transformer": TorchAoConfig(Int8WeightOnlyConfig())})
    stock = DiffusionPipeline.from_pretrained(folder, dtype=torch.float32, quantization_config=config)
    wanted = stock("red", num_inference_steps=3, width=32, height=32, generator=torch.Generator().manual_seed(0)).images
    file = lora(tiny.lora_file(tmp_path / "style.safetensors", {"transformer": stock.transformer}))
    assert not np.array_equal(engine_harness.render(**JOB, loras=[file]), wanted)
    engine_harness.engine.obey(protocol.Sleep())
    assert np.array_equal(engine_harness.render(**JOB, quality="exact"), wanted)
    assert not np.array_equal(clips.plain(folder, **JOB), wanted)
