"""LoRAs and packed weights stay right under compiled code and CUDA graphs."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from farm_worker.runners.diffusers.lora.rounding import round_fairly
from farm_worker.speed.distance import relative_l2
from tests.support import gpu, tiny
from tests.support.checkpoints import write_fp8, write_gguf
from tests.support.engine_harness import lora

JOB = {"prompt": "red", "seed": 1, "width": 64, "height": 64, "num_frames": 5, "num_inference_steps": 4}
TOLERANCE = 0.02


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.saved(partial(gpu.wide_wan, layers=2), tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fair_rounding_is_the_same_compiled_and_on_a_cpu(dtype):
    values = torch.randn(100_000, generator=torch.Generator().manual_seed(0))
    compiled = torch.compile(round_fairly)(values.to(gpu.DEVICE), dtype)
    assert torch.equal(compiled.cpu(), round_fairly(values, dtype))


@pytest.mark.parametrize("name", ["folder", "q8_0.gguf", "fp8.safetensors"])
def test_loras_come_and_go_and_each_job_gets_its_own(folder, tmp_path, name):
    plain = gpu.load_plain(folder, torch.bfloat16)
    source = folder
    options = {"dtype": "bfloat16", "compile": "on"}
    if name != "folder":
        source = tmp_path / name
        options["config"] = str(folder)
        write = write_gguf if source.suffix == ".gguf" else write_fp8
        plain.transformer.load_state_dict(write(source, load_file(next(folder.glob("transformer/*.safetensors")))))
    path = tiny.lora_file(tmp_path / "style.safetensors", {"transformer": plain.transformer})
    wanted = {0: gpu.plain_latents(plain, **JOB)}
    plain.load_lora_weights(path, adapter_name="style")
    for scale in (0.05, -0.05):
        plain.set_adapters("style", scale)
        wanted[scale] = gpu.plain_latents(plain, **JOB)
        assert relative_l2(wanted[scale], wanted[0]) > 3 * TOLERANCE

    with gpu.gpu_engine(source, tmp_path / "work", **options) as engine:
        for scale in (0, 0.05, -0.05, 0):
            take = engine.start(**JOB, loras=[lora(path, scale)] if scale else [], format="latents")
            assert relative_l2(gpu.latents_of(take), wanted[scale]) < TOLERANCE
            assert take.metrics().compiled
        assert engine.notes() == []
