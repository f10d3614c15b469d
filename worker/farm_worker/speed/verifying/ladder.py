"""Finds which of a recipe's speed-ups agree with the stock path, and in which blocks."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from farm.spec.verdicts import Check, percent
from farm_worker.speed.recipe import IN_BLOCKS, STOCK, Recipe
from farm_worker.speed.verifying.trials import Trial, Trials

MOST_SEARCH_TRIALS = 24
"""Enough to find two faulty blocks among forty."""
SEARCH_SHARE = 0.75
"""Of the tolerance, what a speed-up that is kept in only some blocks may use. The rest is for the next ones."""


def climb(recipe: Recipe, speed_ups: Sequence[str], trials: Trials, blocks: Mapping[str, str]) -> list[Check]:
    """Check the speed-ups, which are given with each after those that it needs.

    Each set of them is compiled anew, so they are measured together first. Only if that misses are they
    added to the stock path one at a time.
    """
    together = trials.measure(recipe)
    if together.passed:
        return [_kept(speed_up, together, recipe) for speed_up in speed_ups]

    checks: list[Check] = []
    for number, speed_up in enumerate(speed_ups, 1):
        rung = recipe.without(*speed_ups[number:])
        if getattr(rung, speed_up):
            is_as_first_tried = number == len(speed_ups) and all(check.kept and not check.blocks for check in checks)
            trial = together if is_as_first_tried else trials.measure(rung)
            check = _judge(speed_up, rung, trial, trials, blocks)
        else:
            reason = "It builds on another speed-up that was dropped."
            check = Check(speed_up=speed_up, error=None, tolerance=together.tolerance, kept=False, reason=reason)
        checks.append(check)
        recipe = obeying(recipe, [check])
    return checks


def obeying(recipe: Recipe, checks: Sequence[Check]) -> Recipe:
    """The recipe, less what the checks dropped."""
    for check in checks:
        if not check.kept:
            recipe = recipe.without(check.speed_up)
        elif check.blocks:
            recipe = recipe.exempting(check.speed_up, check.blocks)
    return recipe


def check_of(speed_up: str, trial: Trial) -> Check:
    """For a speed-up that is kept or dropped as a whole."""
    return _kept(speed_up, trial, STOCK) if trial.passed else _dropped(speed_up, trial)


def _judge(speed_up: str, rung: Recipe, trial: Trial, trials: Trials, blocks: Mapping[str, str]) -> Check:
    if trial.passed:
        return _kept(speed_up, trial, rung)
    if speed_up in IN_BLOCKS:
        faulty = _find_faulty_blocks(speed_up, rung, trials, blocks)
        if 0 < len(faulty) < len(blocks):
            in_the_rest = rung.exempting(speed_up, faulty)
            retrial = trials.measure(in_the_rest)
            if retrial.passed:
                return _kept(speed_up, retrial, in_the_rest, raised=trial.raised is not None)
    return _dropped(speed_up, trial)


def _find_faulty_blocks(speed_up: str, rung: Recipe, trials: Trials, blocks: Mapping[str, str]) -> set[str]:
    """Give the speed-up to one kind of block after another, and halve each group that misses."""
    kinds = defaultdict(list)
    for name, kind in blocks.items():
        kinds[kind].append(name)
    faulty = set(blocks)
    groups = deque(kinds.values())
    for _ in range(MOST_SEARCH_TRIALS):
        if not groups:
            break
        group = groups.popleft()
        trial = trials.measure(rung.exempting(speed_up, faulty - set(group)))
        if trial.error <= SEARCH_SHARE * trial.tolerance:
            faulty -= set(group)
        elif len(group) > 1 and not trial.raised:  # blocks of a kind share their code, so each half would raise too
            middle = len(group) // 2
            groups.extend([group[:middle], group[middle:]])

    # Where most of a kind miss, the others only matter less to this call.
    for names in kinds.values():
        if len(faulty.intersection(names)) > len(names) / 2:
            faulty.update(names)
    return faulty


def _kept(speed_up: str, trial: Trial, recipe: Recipe, *, raised: bool = False) -> Check:
    return Check(
        speed_up=speed_up,
        error=trial.error,
        tolerance=trial.tolerance,
        kept=True,
        blocks=sorted(block for exempt_from, block in recipe.exemptions if exempt_from == speed_up),
        raised=raised,
    )


def _dropped(speed_up: str, trial: Trial) -> Check:
    error = None
    if trial.raised:
        reason = f"It failed where the stock path works. {trial.raised}"
    elif math.isinf(trial.error):
        reason = "Its result was not finite."
    else:
        error = trial.error
        reason = f"Its result was {percent(error)} off."
    return Check(
        speed_up=speed_up,
        error=error,
        tolerance=trial.tolerance,
        kept=False,
        reason=reason,
        raised=trial.raised is not None,
    )
