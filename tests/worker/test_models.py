"""Loading a model in each way that an admin can ask for, and what its card then says."""

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline, EulerDiscreteScheduler, PipelineQuantizationConfig, TorchAoConfig
from safetensors.torch import load_file, save_file

from farm.spec.errors import InvalidRequest, SetupError
from farm_worker import protocol
from farm_worker.pipelines import hub
from farm_worker.pipelines.memory import least_offload
from farm_worker.protocol import Holding, Previewed
from tests.support import clips, tiny
from tests.support.studio import Studio, lora

JOB = {"prompt": "red", "num_inference_steps": 3, "width": 32, "height": 32, "seed": 0}
VIDEO = JOB | {"num_frames": 5}
PHOTO = np.zeros((1, 32, 32, 3), np.uint8)
GB = 2**30


def test_a_single_file_denoiser_takes_its_other_parts_from_the_configs(tmp_path):
    base, tuned = (tiny.saved(tiny.flux, tmp_path / str(seed), seed) for seed in (0, 1))
    weights = "transformer/diffusion_pytorch_model.safetensors"
    save_file(load_file(tuned / weights), file := tmp_path / "tuned.safetensors")
    frames = Studio(file, tmp_path / "work", config=str(base)).render(**JOB, quality="exact")
    (base / weights).unlink()
    (base / weights).write_bytes(file.read_bytes())
    assert np.array_equal(frames, clips.plain(base, **JOB))


def test_a_standard_folder_loads_as_the_class_that_is_named(studio_of):
    studio, folder = studio_of(tiny.wan, pipeline="WanModularPipeline")
    assert studio.card.pipeline == "WanModularPipeline"
    guided = [studio.render(**VIDEO, guidance_scale=scale) for scale in (2, 9)]
    assert not np.array_equal(*guided)
    with pytest.raises(SetupError, match="Did you mean 'WanPipeline'"):
        studio.load("typo", folder, pipeline="WanPipelin")


def test_the_request_overrides_the_models_default_which_overrides_the_pipelines(studio_of):
    solver = {"name": "EulerDiscreteScheduler", "config": {"use_karras_sigmas": True}}
    studio, folder = studio_of(tiny.stable_diffusion, scheduler=solver, defaults={"guidance_rescale": 0.9})
    stock = clips.pipeline(str(folder))
    stock.scheduler = EulerDiscreteScheduler.from_config(stock.scheduler.config, use_karras_sigmas=True)
    for params, rescale in [({}, 0.9), ({"guidance_rescale": 0.1}, 0.1)]:
        wanted = clips.plain(folder, **JOB, guidance_rescale=rescale)
        assert np.array_equal(studio.render(**JOB, params=params, quality="exact"), wanted)


def test_flow_shift_is_one_jobs_own(studio_of):
    studio, folder = studio_of(tiny.wan)
    shifted, usual = (studio.start(**VIDEO, params=params, quality="exact") for params in ({"flow_shift": 9}, {}))
    assert np.array_equal(usual.frames(), clips.plain(folder, **VIDEO))
    stock = clips.pipeline(str(folder))
    stock.scheduler = stock.scheduler.from_config(stock.scheduler.config, flow_shift=9)
    assert np.array_equal(shifted.frames(), clips.plain(folder, **VIDEO))


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"negative_prompt": "blue"}, "without params.true_cfg_scale"),
        ({"guidance_scale": 2}, "no effect on model"),
        ({"params": {"strength": 0.5}}, "without inputs.image"),
        ({"inputs": {"mask_image": PHOTO}}, "without inputs.image"),
        ({"inputs": {"ip_adapter_image": PHOTO}}, "no such input"),
    ],
)
def test_what_would_have_no_effect_is_refused(studio_of, asked, cause):
    with pytest.raises(InvalidRequest, match=cause):
        studio_of(tiny.flux)[0].start(**JOB, **asked)


def test_embeddings_go_in_and_latents_pass_from_a_base_model_to_a_refiner(studio_of):
    studio, folder = studio_of(tiny.sdxl)
    stock = clips.pipeline(str(folder))
    with torch.no_grad():
        text, _, pooled, _ = stock.encode_prompt("red")
    inputs = {
        "prompt_embeds": {"anything": text},
        "pooled_prompt_embeds": {"pooled_prompt_embeds": pooled, "more": text.clone()},
    }
    embedded = studio.render(**JOB | {"prompt": None}, inputs=inputs, quality="exact")
    assert np.array_equal(embedded, clips.plain(folder, **JOB))

    wrong = studio.start(
        **JOB | {"prompt": None}, inputs=inputs | {"prompt_embeds": {"x": torch.ones(1, 16, 7)}}
    ).finish()
    assert isinstance(wrong, InvalidRequest)
    assert wrong.message.startswith("inputs.prompt_embeds")

    base = studio.start(**JOB, params={"denoising_end": 0.6}, format="latents", quality="exact")
    latents = load_file(base.file())
    wanted = stock(
        **{k: v for k, v in JOB.items() if k != "seed"},
        denoising_end=0.6,
        output_type="latent",
        generator=torch.Generator().manual_seed(0),
    )
    assert torch.equal(latents["latents"], wanted.images)


def test_a_block_cache_acts_on_fast_jobs_and_is_gone_after_a_cancel(studio_of):
    studio, folder = studio_of(tiny.wan, block_cache={"name": "FirstBlockCacheConfig", "config": {"threshold": 9}})
    cached = studio.render(**VIDEO, quality="fast")
    cancelled, waiting = studio.start(**VIDEO, quality="fast"), studio.start(**VIDEO, quality="exact", priority=-1)
    studio.run_until(lambda: cancelled.task.computed == 3)
    cancelled.stop()
    assert np.array_equal(waiting.frames(), clips.plain(folder, **VIDEO))
    assert not np.array_equal(cached, waiting.frames())
    assert np.array_equal(cached, studio.render(**VIDEO, quality="fast"))


def test_a_missing_attention_backend_is_reported_and_tiling_spares_exact(studio_of):
    studio, folder = studio_of(tiny.stable_diffusion, attention="sage", vae_tiling=True)
    job = JOB | {"width": 64, "height": 64}
    assert "Not using the attention backend sage" in studio.notes()[0]
    assert not np.array_equal(studio.render(**job), clips.plain(folder, **job))
    assert np.array_equal(studio.render(**job, quality="exact"), clips.plain(folder, **job))


def test_a_chosen_attention_backend_serves_all_but_exact(studio_of):
    studio, folder = studio_of(tiny.flux, attention="_native_math")
    processor = studio.resident.variants[0].pipeline.transformer.transformer_blocks[0].attn.processor
    assert np.abs(studio.render(**JOB).astype(int) - clips.plain(folder, **JOB)).max() <= 1
    assert (processor._attention_backend, studio.notes()) == ("_native_math", [])
    assert np.array_equal(studio.render(**JOB, quality="exact"), clips.plain(folder, **JOB))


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
    studio, folder = studio_of(tiny.wan)
    video = studio.start(**VIDEO, quality="exact")
    studio.run_until(lambda: video.task.computed == 2)
    studio.load("other", other := tiny.saved(tiny.flux, tmp_path / "other"))
    urgent = studio.start(**JOB, model="other", priority=1, quality="exact")
    assert np.array_equal(urgent.frames(), clips.plain(other, **JOB))
    assert video.task.computed == 2

    for command in (protocol.Unload("other"), protocol.Sleep()):
        studio.engine.obey(command)
    assert [report for report in studio.reports if isinstance(report, Holding)][-1].models == {"model": "host"}
    assert np.array_equal(video.frames(), clips.plain(folder, **VIDEO))
    assert video.task.computed == 6


@pytest.mark.parametrize(
    ("card_gb", "offload"), [(80, "none"), (32, "none"), (24, "model"), (16, "model"), (12, "group")]
)
def test_wan_5b_is_offloaded_as_little_as_it_must_be(card_gb, offload):
    assert least_offload([int(10.6 * GB), int(9.3 * GB), int(2.6 * GB)], card_gb * GB) == offload


def test_a_download_counts_one_variant_of_each_part_and_checks_the_disk(tmp_path, monkeypatch):
    sizes = {
        "model_index.json": 1, "whole.safetensors": 10**9, "unet/weights.bin": 10**9,
        "unet/model.safetensors": 400, "unet/model.fp16.safetensors": 200,
        "text/model-00001-of-00002.safetensors": 30, "text/model-00002-of-00002.safetensors": 30,
    }  # fmt: skip
    assert [sum(hub.needed(sizes, variant).values()) for variant in (None, "fp16")] == [461, 261]
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "_listing", lambda *_: sizes | {"unet/model.safetensors": 10**17})
    with pytest.raises(SetupError, match="point HF_HOME at a larger disk"):
        hub.download_folder("owner/name", None, None, print)


def test_a_quantized_denoiser_is_diffusers_own_and_takes_a_lora(studio_of, tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig

    choice = {"name": "TorchAoConfig", "config": {"quant_type": {"name": "Int8WeightOnlyConfig"}}}
    studio, folder = studio_of(tiny.flux, quantization={"transformer": choice})
    config = PipelineQuantizationConfig(quant_mapping={"transformer": TorchAoConfig(Int8WeightOnlyConfig())})
    stock = DiffusionPipeline.from_pretrained(folder, dtype=torch.float32, quantization_config=config)
    wanted = stock("red", num_inference_steps=3, width=32, height=32, generator=torch.Generator().manual_seed(0)).images
    file = lora(tiny.lora_file(tmp_path / "style.safetensors", {"transformer": stock.transformer}))
    assert not np.array_equal(studio.render(**JOB, loras=[file]), wanted)
    studio.engine.obey(protocol.Sleep())
    assert np.array_equal(studio.render(**JOB, quality="exact"), wanted)
    assert not np.array_equal(clips.plain(folder, **JOB), wanted)
