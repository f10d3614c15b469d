"""Ranks that are threads of the test's process, each with its own copy of a tiny denoiser, over real gloo."""

import copy
import inspect
import itertools
from concurrent.futures import ThreadPoolExecutor

import diffusers
import torch

from farm_worker.calls.call import Call, Denoiser, Position
from farm_worker.speed.executor import LocalExecutor
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.sequence.group import Group
from farm_worker.speed.verifying.verifier import Verifier
from tests.support.tiny import denoisers

CPU = torch.device("cpu")
LOSSLESS = Recipe(verifies=True)
PATIENCE_SECONDS = 120
"""Longer than any machine's load explains. A test of the deadline sets its own."""


def on_threads(work, ranks):
    """Give each rank's future, once all have ended."""
    with ThreadPoolExecutor(ranks) as pool:
        return [pool.submit(work, rank) for rank in range(ranks)]


def form(folder, size):
    return [end.result() for end in on_threads(lambda rank: Group(folder, rank, size, CPU, PATIENCE_SECONDS), size)]


class _NoLoras:
    def remove_loras(self):
        return


class Ranks:
    def __init__(self, model, folder, recipe=LOSSLESS, most=4):
        self.models = [copy.deepcopy(model).eval() for _ in range(most)]
        self.verdicts = []
        self.notes = []
        self.executors = [self._executor_of(own) for own in self.models]
        self.owner = self.executors[0]
        self.owner.prepare(recipe)
        self._folders = (folder / str(number) for number in itertools.count())

    def call(self, arguments):
        kind = type(self.models[0])
        _, *names = inspect.signature(kind.forward).parameters
        denoiser = Denoiser("transformer", kind.__name__, tuple(names), "cpu")
        return Call(denoiser, (), arguments | {"return_dict": False}, None, Position(step=5, steps=10), 0)

    def unsplit(self, call):
        return self.owner.launch(call, replayable=False).output()

    def launch(self, call, split):
        """Run a call over a new group, and give each rank's future."""
        groups = form(next(self._folders), split.size)
        futures = on_threads(lambda rank: self.executors[rank].launch_split(call, split, groups[rank]), split.size)
        self.sent_bytes = sum(group.sent_bytes for group in groups)
        for group in groups:
            group.close()
        return futures

    def split(self, call, size):
        """Run a call as its owner plans it, and give rank 0's `Launched`."""
        return self.launch(call, self.owner.plan_split(call, size))[0].result()

    def _executor_of(self, model):
        verifier = Verifier("tiny", CPU, self.verdicts.append, self.notes.append, pulse=lambda: None)
        return LocalExecutor({"transformer": model}, _NoLoras(), verifier, self.notes.append)


def _hiding(tokens, visible):
    return torch.arange(tokens) < torch.tensor(visible)[:, None]


def wan(frames=3, height=6, width=10, text_tokens=7, **config):
    sizes = {"num_attention_heads": 3, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
    model = diffusers.WanTransformer3DModel(**sizes | {"num_layers": 2} | config)
    return model, {
        "hidden_states": torch.randn(2, 16, frames, height, width),
        "timestep": torch.tensor([500.0, 300.0]),
        "encoder_hidden_states": torch.randn(2, text_tokens, 8),
    }


def wan_with_a_prompt_as_long_as_a_share():
    """Two ranks have 22 and 23 of its tokens."""
    return wan(text_tokens=22)


def wan_with_timesteps_by_token():
    model, arguments = wan()
    return model, arguments | {"timestep": 1000 * torch.rand(2, 45)}


def wan_from_a_picture():
    model, arguments = wan(text_tokens=512, image_dim=8, added_kv_proj_dim=36)
    return model, arguments | {"encoder_hidden_states_image": torch.randn(2, 5, 8)}


def ltx(timesteps=1):
    model = denoisers.ltx(num_layers=2)
    return model, {
        "hidden_states": torch.randn(2, 24, 8),
        "encoder_hidden_states": torch.randn(2, 12, 16),
        "timestep": 1000 * torch.rand(2, timesteps),
        "encoder_attention_mask": _hiding(12, [3, 9]),
        "num_frames": 2,
        "height": 3,
        "width": 4,
    }


def ltx_from_a_picture():
    return ltx(timesteps=24)


def ltx_2(rope_type="interleaved", timesteps=()):
    model = denoisers.ltx2(num_layers=2, rope_type=rope_type)
    return model, {
        "hidden_states": torch.randn(2, 24, 8),
        "audio_hidden_states": torch.randn(2, 11, 8),
        "encoder_hidden_states": torch.randn(2, 12, 16),
        "audio_encoder_hidden_states": torch.randn(2, 12, 16),
        "timestep": 1000 * torch.rand(2, *timesteps),
        "audio_timestep": 1000 * torch.rand(2),
        "encoder_attention_mask": _hiding(12, [3, 9]),
        "audio_encoder_attention_mask": _hiding(12, [3, 9]),
        "num_frames": 2,
        "height": 3,
        "width": 4,
        "audio_num_frames": 11,
    }


def ltx_2_from_a_picture():
    return ltx_2("split", timesteps=[24])


def flux(tokens=25, text_tokens=8):
    model = denoisers.flux(num_attention_heads=3)
    return model, {
        "hidden_states": torch.randn(1, tokens, 4),
        "encoder_hidden_states": torch.randn(1, text_tokens, 16),
        "pooled_projections": torch.randn(1, 16),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.randint(9, (tokens, 3)).float(),
        "txt_ids": torch.zeros(text_tokens, 3),
    }


def flux_2():
    model = denoisers.flux2()
    return model, {
        "hidden_states": torch.randn(1, 24, 4),
        "encoder_hidden_states": torch.randn(1, 9, 16),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.randint(9, (1, 24, 4)).float(),
        "txt_ids": torch.randint(9, (1, 9, 4)).float(),
    }


def qwen_image(text_tokens=9):
    """It edits a second picture, and its rows' prompts are padded."""
    model = denoisers.qwen_image(num_layers=2, zero_cond_t=True)
    return model, {
        "hidden_states": torch.randn(2, 29, 16),
        "encoder_hidden_states": torch.randn(2, text_tokens, 16),
        "encoder_hidden_states_mask": _hiding(text_tokens, [2, text_tokens]),
        "timestep": torch.tensor([0.5, 0.5]),
        "img_shapes": [[(1, 5, 5), (1, 2, 2)]] * 2,
    }


def helios(**config):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
    model = diffusers.HeliosTransformer3DModel(**sizes, num_layers=2, rope_dim=(4, 4, 4), **config)
    return model, {
        "hidden_states": torch.randn(1, 16, 3, 6, 10),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": torch.randn(1, 7, 8),
    }
