"""A pair of quantized experts, added with the CLI, renders through the whole farm with a LoRA on top."""

import numpy as np
import torch
from diffusers import DiffusionPipeline
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from safetensors.torch import save_file

from tests.support import clips, tiny
from tests.support.checkpoints import write_fp8, write_gguf
from tests.support.command import run
from tests.support.lora_layouts import Trainer
from tests.support.tiny import original

JOB = {"prompt": "red", "num_inference_steps": 4, "width": 32, "height": 32, "num_frames": 5}


def test_an_uploaded_pair_of_experts_takes_a_lora_of_differences_alone(farm, tmp_path):
    folder = tiny.saved(tiny.wan_two_experts, tmp_path / "base")
    pipeline = DiffusionPipeline.from_pretrained(folder)
    high = write_gguf(tmp_path / "high.gguf", original.renamed(pipeline.transformer.state_dict(), original.WAN))
    low = write_fp8(tmp_path / "low.safetensors", original.renamed(pipeline.transformer_2.state_dict(), original.WAN))
    trainer = Trainer(low)
    trainer.diff("head.modulation")
    trainer.diff("head.head.weight")
    save_file(trainer.tensors, tmp_path / "tint.safetensors")
    pipeline.transformer.load_state_dict(convert_wan_transformer_to_diffusers(high))
    pipeline.transformer_2.load_state_dict(convert_wan_transformer_to_diffusers(trainer.merged))
    wanted = np.stack(pipeline(**JOB, generator=torch.Generator().manual_seed(1), output_type="pil").frames[0])

    settings = ["--set", f"config={folder}", "--set", f"low_noise={tmp_path / 'low.safetensors'}"]
    run(farm, "models", "add", "pair", tmp_path / "high.gguf", "--upload", *settings)
    run(farm, "loras", "add", "tint", "--low", tmp_path / "tint.safetensors")
    for name in ("high.gguf", "low.safetensors"):
        (tmp_path / name).unlink()
    job = farm.client.wait(farm.client.submit(**JOB, model="pair", seed=1, format="frames", loras=[{"name": "tint"}]))
    assert job.status == "succeeded", job.error
    assert np.abs(clips.frames_of(job) - wanted.astype(int)).max() <= 1
    farm.client.remove_lora("tint")
    farm.client.remove_model("pair")
