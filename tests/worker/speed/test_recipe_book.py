"""What each quality and memory mode resolves to, on a GPU that only claims to be an H100."""

from dataclasses import replace
from itertools import product
from typing import get_args

import pytest
import torch

from farm.spec.card import Abilities, Options
from farm.spec.memory_mode import MemoryMode
from farm.spec.request import Quality
from farm_worker.sharing import Sharing, sharing_of
from farm_worker.speed import attention, recipe_book
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.recipe_book import RecipeBook, Traits

GB = 2**30
ABLE = Abilities(interleaves=True, stacks=True, resumes=True)
WHOLE = Traits(weights_bytes=20 * GB, can_offload=True, can_halve_vae=True)


@pytest.fixture(autouse=True)
def an_h100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(recipe_book, "capacity_bytes", lambda device: 80 * GB)
    monkeypatch.setattr(attention, "find_kernel_fault", lambda name, device: None)


def book(traits=WHOLE, notes=None, **options):
    denoisers = {"unet": torch.nn.Sequential(torch.nn.GroupNorm(1, 1))}
    note = print if notes is None else notes.append
    return RecipeBook(denoisers, traits, Options(**options), torch.device("cuda"), note, compile=True)


def test_exact_is_the_stock_model():
    assert book(vae_tiling=True).resolve("exact", ABLE) == Recipe(journalled=True)


def test_fast_is_lossless_with_fp8_and_the_step_cache():
    lossless = book().resolve("lossless", ABLE)
    assert lossless.compiled and lossless.cuda_graphs and lossless.half_vae and lossless.compiled_vae
    assert lossless.attention_kernel == "FlashAttention-3"
    assert book().resolve("fast", ABLE) == replace(lossless, fp8_linear=True, fp8_attention=True, step_cache=True)


def test_fast_without_room_for_fp8_says_so_once_and_shares_the_compiled_code_of_lossless():
    notes = []
    recipes = book(replace(WHOLE, weights_bytes=75 * GB), notes)
    for _ in range(2):
        assert recipes.resolve("fast", ABLE).for_compiler == recipes.resolve("lossless", ABLE).for_compiler
    [note] = notes
    assert "without FP8" in note


def test_weights_that_move_get_no_graphs_or_fp8_and_run_alone():
    recipe = book(replace(WHOLE, offload="model", can_offload=False)).resolve("fast", ABLE)
    assert recipe.compiled
    assert not (recipe.cuda_graphs or recipe.fp8_linear or recipe.half_vae)
    assert recipe.sharing is Sharing.ALONE


def test_streamed_weights_keep_the_fast_kernels_and_share_the_gpu_but_get_no_graphs():
    recipe = book(replace(WHOLE, weights_bytes=200 * GB, offload="group", can_offload=False)).resolve("fast", ABLE)
    whole = book().resolve("fast", ABLE)
    assert recipe == replace(whole, cuda_graphs=False, channels_last=False, merged_loras=False)


def test_a_job_that_is_offloaded_runs_the_stock_denoiser():
    recipe = book().resolve("lossless", ABLE, MemoryMode.OFFLOADED)
    assert recipe == Recipe(
        Sharing.ALONE,
        fair_lora_rounding=True,
        journalled=True,
        whole_device=True,
        tiled_vae=True,
        offloaded=True,
    )


def test_the_supervisor_and_the_engine_agree_on_sharing_for_a_model_that_is_whole():
    for quality, memory_mode, *flags in product(get_args(Quality), MemoryMode, *[(False, True)] * 3):
        abilities = Abilities(**dict(zip(Abilities.model_fields, flags, strict=True)))
        assert book().resolve(quality, abilities, memory_mode).sharing is sharing_of(quality, memory_mode, abilities)
