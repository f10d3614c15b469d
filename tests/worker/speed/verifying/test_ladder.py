"""Whichever speed-ups are faulty, in whichever blocks, just those are dropped."""

import random
from dataclasses import replace

import pytest
import torch

from farm_worker.speed.recipe import IN_BLOCKS, Recipe
from farm_worker.speed.verifying import ladder
from farm_worker.speed.verifying.trials import Trials, Work

FAST = Recipe(compiled=True, rewrites=True, attention_kernel="any", fp8_linear=True, fp8_attention=True)
LOSSLESS = FAST.without("fp8_linear", "fp8_attention")
BLOCKS = {f"double.{n}": "Double" for n in range(19)} | {f"single.{n}": "Single" for n in range(38)}
LATENTS = torch.ones(1000)


def checks_of(run, recipe=FAST, arguments=(LATENTS,)):
    speed_ups = recipe.denoiser_speed_ups
    trials = Trials(Work(run, arguments, False, BLOCKS), recipe.without(*speed_ups), lambda: None)
    return {check.speed_up: check for check in ladder.climb(recipe, speed_ups, trials, BLOCKS)}


def with_faults(faults, *, raising=False):
    """A model that is 50% off for each block that uses a speed-up which is faulty there."""

    def run(recipe, arguments):
        met = sum(bool(getattr(recipe.for_block(block), speed_up)) for speed_up, block in faults)
        if met and raising:
            raise RuntimeError("no kernel for that")
        return arguments[0] * (1 + 0.5 * met)

    return run


def test_a_sound_recipe_takes_one_stock_run_and_one_quick_run():
    recipes = []

    def run(recipe, arguments):
        recipes.append(recipe)
        return arguments[0] * (1.01 if recipe.compiled else 1)

    checks = checks_of(run)
    assert recipes == [Recipe(), FAST]
    assert list(checks) == list(IN_BLOCKS)
    assert all(check.kept and check.error == pytest.approx(0.01, rel=0.01) for check in checks.values())


@pytest.mark.parametrize("seed", range(12))
def test_a_fault_in_a_block_or_two_costs_only_those_blocks_only_that_speed_up(seed):
    chance = random.Random(seed)
    speed_up = chance.choice(IN_BLOCKS)
    blocks = sorted(chance.sample(list(BLOCKS), chance.choice([1, 2])))
    checks = checks_of(with_faults([(speed_up, block) for block in blocks]))
    assert all(check.kept for check in checks.values())
    assert {name: check.blocks for name, check in checks.items() if check.blocks} == {speed_up: blocks}


@pytest.mark.parametrize("speed_up", ["rewrites", "fp8_linear", "fp8_attention"])
@pytest.mark.parametrize("raising", [False, True])
def test_a_fault_in_every_block_drops_that_speed_up_alone(speed_up, raising):
    checks = checks_of(with_faults([(speed_up, block) for block in BLOCKS], raising=raising))
    assert [name for name, check in checks.items() if not check.kept] == [speed_up]
    assert checks[speed_up].raised == raising
    assert ("no kernel for that" if raising else "% off") in checks[speed_up].reason
    assert ladder.obeying(FAST, list(checks.values())) == replace(FAST, **{speed_up: False})


def test_code_that_raises_in_one_kind_of_block_is_kept_in_the_other():
    doubles = sorted(name for name, kind in BLOCKS.items() if kind == "Double")
    checks = checks_of(with_faults([("fp8_linear", block) for block in doubles], raising=True))
    assert checks["fp8_linear"].kept
    assert checks["fp8_linear"].blocks == doubles


@pytest.mark.parametrize(("sensitivity", "kept"), [(1, False), (8, True)])
def test_a_model_whose_own_rounding_is_loud_gets_a_wider_tolerance(sensitivity, kept):
    def run(recipe, arguments):
        return arguments[0] ** sensitivity * (1.04 if recipe.compiled else 1)

    assert checks_of(run, LOSSLESS)["compiled"].kept == kept


def test_trials_leave_the_random_state_and_a_cache_among_the_arguments_as_they_were():
    def run(recipe, arguments):
        latents, cache = arguments
        cache.add(len(cache))
        return latents * len(cache) + torch.randn(latents.shape)

    cache = set()
    random_state = torch.get_rng_state()
    assert checks_of(run, arguments=(LATENTS, cache))["compiled"].error == 0
    assert not cache
    assert torch.equal(torch.get_rng_state(), random_state)
