"""The one answer to "may these jobs share the GPU?". It imports no torch, so the supervisor asks here too."""

from enum import IntEnum

from farm.spec.card import Abilities
from farm.spec.memory_mode import MemoryMode
from farm.spec.request import Quality


class Sharing(IntEnum):
    """How closely a job may work with others. Each level allows what the one below it does."""

    ALONE = 0
    """No other job may use its model until its window ends."""
    TAKES_TURNS = 1
    """Other jobs' calls may run between its own."""
    STACKS_CALLS = 2
    """Its calls may run in one batch with those of jobs that have the same recipe."""


def sharing_of(
    quality: Quality,
    memory_mode: MemoryMode,
    abilities: Abilities,
    *,
    changes_model: bool = False,
) -> Sharing:
    """`changes_model`: the job moves or alters the shared weights as it runs, as an offloaded one does.

    Only the engine knows that, so the supervisor takes the final answer from the job's first `Stepped`.
    """
    if memory_mode >= MemoryMode.ALONE:
        return Sharing.ALONE
    if changes_model or not abilities.interleaves:
        return Sharing.ALONE
    if quality == "exact" or not abilities.stacks:
        return Sharing.TAKES_TURNS  # a batch rounds differently from a call by itself
    return Sharing.STACKS_CALLS
