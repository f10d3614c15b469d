"""A job's own small work is replayed as a CUDA graph, and gives the same bits as a plain run."""

import numpy as np
import pytest
import torch

from farm_worker import protocol
from farm_worker.speed.replayer import MOST_VALUES, Replayer
from tests.support import gpu, tiny
from tests.support.engine_harness import lora

PICTURE = {"seed": 1, "width": 64, "height": 64, "num_inference_steps": 2}
PROMPTS = ["red", "green", "blue", "red circle", "green square"]


def stable_diffusion_with_small_latents():
    """The half-precision VAE is verified, and so used, only on latents of a plausible size."""
    pipeline = tiny.stable_diffusion()
    pipeline.vae.register_to_config(scaling_factor=20.0)
    return pipeline


def test_each_replay_has_its_own_input_and_keeps_its_output(replays_of):
    replayer = Replayer("part", lambda values, power: values**power)
    outputs = [replayer(torch.full([4], number, device=gpu.DEVICE), power=2) for number in range(6)]
    assert [output.tolist() for output in outputs] == [[number**2] * 4 for number in range(6)]
    assert len(replays_of["part"]) == 4


@pytest.mark.parametrize(
    "work",
    [
        pytest.param(lambda values: values + torch.rand_like(values), id="draws noise"),
        pytest.param(lambda values: values.repeat(MOST_VALUES), id="is large"),
        pytest.param(lambda values: values * values.sum().item(), id="waits for the GPU"),
        pytest.param(lambda values: (values * 2, object()), id="returns a cache"),
    ],
)
def test_work_that_a_graph_does_not_suit_runs_plainly(work, replays_of):
    values = torch.ones(2, device=gpu.DEVICE)
    torch.manual_seed(0)
    wanted = [work(values)[0].tolist() for _ in range(5)]
    torch.manual_seed(0)
    replayer = Replayer("part", work)
    assert [replayer(values)[0].tolist() for _ in range(5)] == wanted
    assert replays_of["part"] == []


@pytest.mark.parametrize("draws", [False, True])
def test_a_generator_keeps_work_from_a_graph_only_if_it_is_drawn_from(draws, replays_of):
    def work(values, generator):
        return values + (torch.rand(1, generator=generator).item() if draws else 1)

    values = torch.ones(2, device=gpu.DEVICE)
    replayer = Replayer("part", work)
    for seed in range(5):
        found = replayer(values, generator=torch.Generator().manual_seed(seed))
        assert torch.equal(found, work(values, torch.Generator().manual_seed(seed)))
    assert bool(replays_of["part"]) != draws


def test_a_replay_that_rounds_otherwise_is_never_used(replays_of):
    replayer = Replayer("part", lambda values: values + 1e-6 * torch.cuda.is_current_stream_capturing())
    values = torch.ones(2, device=gpu.DEVICE)
    assert all(torch.equal(replayer(values), values) for _ in range(8))
    assert len(replays_of["part"]) == 1


def test_a_picture_is_the_same_once_its_prompt_and_its_decode_are_replayed(tmp_path, replays_of):
    folder = tiny.saved(stable_diffusion_with_small_latents, tmp_path / "model")
    plain = gpu.load_plain(folder)
    style = tiny.lora_file(tmp_path / "style.safetensors", {"text_encoder": plain.text_encoder})
    with gpu.gpu_engine(folder, tmp_path / "work", compile="on") as engine:
        styled = engine.render(**PICTURE, prompt="red", loras=[lora(style)])
        first = [engine.render(**PICTURE, prompt=prompt) for prompt in PROMPTS]
        assert replays_of["text_encoder"]
        assert replays_of["vae"]
        assert not np.array_equal(styled, first[0])

        engine.engine.obey(protocol.Sleep())  # which moves the weights, and forgets the prompts
        for prompt, wanted in reversed([*zip(PROMPTS, first, strict=True)]):
            assert np.array_equal(engine.render(**PICTURE, prompt=prompt), wanted)
        assert np.array_equal(engine.render(**PICTURE, prompt="red", loras=[lora(style)]), styled)
        assert engine.notes() == []
