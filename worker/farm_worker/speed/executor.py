"""Runs calls on this process's device, with the denoisers in the form that a recipe asks for."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from farm.spec.verdicts import Phase
from farm_worker import blame
from farm_worker.calls.call import Call
from farm_worker.calls.device import raise_if_device_error
from farm_worker.calls.executor import Launched, StockExecutor
from farm_worker.speed import fp8, skip_connections, streaming, wan
from farm_worker.speed.fallback import Fallback
from farm_worker.speed.graphs import GRAPH_TOLERANCE, Graphs
from farm_worker.speed.recipe import STOCK, Recipe
from farm_worker.speed.regions import SPEED_ERRORS, Regions, blocks_of
from farm_worker.speed.sequence.checks import SplitChecks
from farm_worker.speed.sequence.group import Alone, Group
from farm_worker.speed.sequence.launcher import Split, SplitLauncher
from farm_worker.speed.sparse.launcher import SparseLauncher
from farm_worker.speed.sparse.scope import long_grid_of
from farm_worker.speed.verifying import ladder
from farm_worker.speed.verifying.trials import Trial, Work
from farm_worker.speed.verifying.verifier import Case, Verifier, are_plausible, size_class_of

LATE_FROM = 2 / 3
"""Of a render's steps. Activations differ between the first steps and the last, so both are verified."""


class LoraHost(Protocol):
    """The part of a runner that puts LoRAs into its model."""

    def apply_loras(self, recipe: Recipe, on_change: Callable[[Tensor], None]) -> None: ...

    def remove_loras(self) -> None: ...


class _Filter(NamedTuple):
    """A convolution's weight, in two layouts."""

    weight: Tensor
    as_loaded: Tensor
    channels_last: Tensor


class LocalExecutor:
    """A call runs by its job's recipe, less whatever the verifier has dropped for such calls."""

    def __init__(
        self,
        denoisers: Mapping[str, Any],
        loras: LoraHost,
        verifier: Verifier,
        note: Callable[[str], None],
    ) -> None:
        self._denoisers = denoisers
        self._loras = loras
        self._verifier = verifier
        self._note = note
        self._stock = StockExecutor(denoisers)
        self._regions = {name: Regions(blocks_of(denoiser)) for name, denoiser in denoisers.items()}
        for name, denoiser in denoisers.items():
            skip_connections.join_quickly(denoiser, self._regions[name].blocks.values())
        self._compiling = Fallback(note)
        self._sparse = SparseLauncher(note)
        self._splitters = {
            name: SplitLauncher(denoiser, self._regions[name].blocks) for name, denoiser in denoisers.items()
        }
        self._split_checks = SplitChecks(verifier)
        self._recipe = STOCK
        """The recipe of the jobs whose turn it is."""
        self._form: Recipe | None = STOCK
        """What the model is in just now. None after a change that failed part way."""
        self._attention_backend: str | None = None
        self._filters: list[_Filter] = []
        self._graphs: dict[Recipe, Graphs] = {}
        self._has_fp8_copies = False

    def prepare(self, recipe: Recipe) -> None:
        if self._form is None or recipe != self._recipe:
            self._take_form(recipe)
            self._recipe = recipe

    def launch(self, call: Call, *, replayable: bool) -> Launched:
        recipe = self._recipe
        if not (recipe.denoiser_speed_ups and call.tensors):
            return Launched.done(self._run(recipe, call))
        case = _case_of(call, recipe)
        self._verify_if_due(call, case)
        return self._launch_or_fall_back(call, case, replayable=replayable)

    def settled_recipe(self, call: Call) -> Recipe | None:
        """What a call would really run by, or None if launching it would verify that first."""
        if call.tensors and self._verifier.is_due(_case_of(call, self._recipe), _phase_of(call)):
            return None
        return self._vetted(call)

    def can_split(self, call: Call, size: int) -> bool:
        """Whether that many ranks may share a call's tokens, as far as is known."""
        if not self._splitters[call.denoiser.name].suits(call, self._recipe, size):
            return False
        return not self._split_checks.has_failed(call, self._vetted(call))

    def plan_split(self, call: Call, size: int) -> Split | None:
        """Decide how all the ranks run a call, or that they can't. Only its owner does, by the prepared recipe."""
        if not self.can_split(call, size):
            return None
        self._verify_if_due(call, _case_of(call, self._recipe))
        return self._split_checks.plan(call, self._vetted(call), size)

    def launch_split(self, call: Call, split: Split, group: Group | Alone) -> Launched:
        """Run this rank's share of a call. Rank 0 has the output to use.

        Raises `SplitFailed` on every rank if any of them fails.
        """
        launch = partial(self._launch_share, call, split, group)
        if split.is_checked and group.rank == 0:
            return self._split_checks.launch_and_check(call, split.recipe, launch, self._as_work(call))
        return launch()

    def rehearse_split(self, call: Call, split: Split) -> None:
        """Compile for a split call, with no other rank kept waiting."""
        self._launch_share(call, replace(split, is_checked=False), Alone(split.size - 1, split.size))

    def missing_bytes(self, recipe: Recipe) -> int:
        """What a recipe needs on the device, beside the weights, that isn't there yet."""
        if recipe.fp8_linear and not self._has_fp8_copies:
            return fp8.bytes_of_copies(self._denoisers.values())
        return 0

    def release(self) -> None:
        """Let go of all that it holds on the device. The prepared recipe must have no speed-ups."""
        self._filters = []
        self._graphs = {}
        self._has_fp8_copies = False

    def _vetted(self, call: Call) -> Recipe:
        """The recipe that a call would really run by."""
        if not (self._recipe.denoiser_speed_ups and call.tensors):
            return self._recipe
        recipe = self._verifier.vetted(_case_of(call, self._recipe))
        return recipe if self._compiling.allows((recipe.for_compiler, call.layout)) else recipe.without("compiled")

    def _verify_if_due(self, call: Call, case: Case) -> None:
        if self._verifier.is_due(case, _phase_of(call)) and are_plausible(call.tensors[0]):
            self._verifier.verify(case, _phase_of(call), self._as_work(call))

    def _launch_share(self, call: Call, split: Split, group: Group | Alone) -> Launched:
        recipe = replace(split.recipe, split_tokens=True)

        def launch() -> Launched:
            # A checked call stays dense, like the one that it is compared with.
            if not split.is_checked and (launched := self._launch_sparse(recipe, call)):
                return launched
            return Launched.done(self._run(recipe, call), compiled=recipe.compiled)

        take_form = partial(self._take_form, recipe) if recipe != self._form else None
        return self._splitters[call.denoiser.name].launch(call, recipe, group, take_form, launch)

    def _launch_sparse(self, recipe: Recipe, call: Call) -> Launched | None:
        if not recipe.sparse_attention:
            return None
        return self._sparse.launch(call, self._denoisers[call.denoiser.name], partial(self._run, recipe, call))

    def _launch_or_fall_back(self, call: Call, case: Case, *, replayable: bool) -> Launched:
        """Code that was verified may still fail to compile for another layout."""
        recipe = self._verifier.vetted(case)
        layout = (recipe.for_compiler, call.layout)
        if not self._compiling.allows(layout):
            return Launched.done(self._run(recipe.without("compiled"), call))
        try:
            launched = self._launch(recipe, call, case, replayable=replayable)
        except SPEED_ERRORS as error:
            raise_if_device_error(error)
            cause = blame.describe(error)
        else:
            self._compiling.worked(layout)
            return launched
        output = self._run(recipe.without("compiled"), call)  # if this raises too, the fault was the job's
        self._compiling.failed(layout, f"Some calls ran uncompiled, since compiling failed. {cause}")
        return Launched.done(output)

    def _launch(self, recipe: Recipe, call: Call, case: Case, *, replayable: bool) -> Launched:
        if launched := self._launch_sparse(recipe, call):
            return launched
        if not (replayable and recipe.cuda_graphs) or self._is_sparse_later(recipe, call):
            return Launched.done(self._run(recipe, call), compiled=recipe.compiled)
        self._take_form(recipe)
        key = recipe.without_loras
        if key not in self._graphs:
            self._graphs[key] = Graphs(self._stock.run, self._note)
        output = self._graphs[key].launch(_rewritten(call, recipe), partial(self._record_graph_check, case))
        return Launched(output, compiled=recipe.compiled)

    def _is_sparse_later(self, recipe: Recipe, call: Call) -> bool:
        """Such a call only seems short, by the times of sparse ones. Capturing it would cost more than it saves."""
        return recipe.sparse_attention and long_grid_of(call, self._denoisers[call.denoiser.name]) is not None

    def _run(self, recipe: Recipe, call: Call) -> Any:
        self._take_form(recipe)
        return self._stock.run(_rewritten(call, recipe))

    def _as_work(self, call: Call) -> Work:
        def run(recipe: Recipe, arguments: Any) -> Any:
            args, kwargs = arguments
            return self._run(recipe, replace(call, args=args, kwargs=kwargs))

        name = call.denoiser.name
        dtypes = {weight.dtype for weight in self._denoisers[name].parameters()}
        return Work(
            run,
            arguments=(call.args, call.kwargs),
            in_single_precision=dtypes == {torch.float32} and call.autocast is None,
            blocks={path: type(block).__name__ for path, block in self._regions[name].blocks.items()},
        )

    def _record_graph_check(self, case: Case, error: float) -> None:
        self._verifier.record(case, [ladder.check_of("cuda_graphs", Trial(error, GRAPH_TOLERANCE))])

    def _take_form(self, recipe: Recipe) -> None:
        before = self._form
        if recipe == before:
            return
        self._form = None  # until every step below has worked
        loras_change = before is None or _lora_form(before) != _lora_form(recipe)
        if loras_change:
            self._loras.remove_loras()
        for regions in self._regions.values():
            regions.use(recipe)
        self._lay_out_filters(channels_last=recipe.channels_last)
        # A split call has a backend of its own, which calls the recipe's.
        self._use_attention_backend(None if recipe.split_tokens else recipe.attention_backend)
        if loras_change and recipe.loras:
            self._loras.apply_loras(recipe, self._weight_changed)
        if recipe.fp8_linear:
            self._has_fp8_copies = True
        self._form = recipe

    def _lay_out_filters(self, *, channels_last: bool) -> None:
        """Channels-last is the layout that tensor cores read."""
        if channels_last and not self._filters:
            self._filters = [found for denoiser in self._denoisers.values() for found in _filters_of(denoiser)]
        for found in self._filters:
            found.weight.data = found.channels_last if channels_last else found.as_loaded

    def _use_attention_backend(self, name: str | None) -> None:
        if name == self._attention_backend:
            return
        for denoiser in self._denoisers.values():
            if name is None:
                denoiser.reset_attention_backend()
            else:
                denoiser.set_attention_backend(name)
        self._attention_backend = name

    def _weight_changed(self, weight: Tensor) -> None:
        """Its copies are stale now, and so is any graph that reads one."""
        fp8.forget_copy(weight)
        streaming.forget(weight)
        self._graphs = {recipe: graphs for recipe, graphs in self._graphs.items() if not recipe.fp8_linear}


def _case_of(call: Call, recipe: Recipe) -> Case:
    return Case(call.denoiser.name, recipe, recipe.denoiser_speed_ups, size_class_of(call.tensors[0]))


def _phase_of(call: Call) -> Phase:
    position = call.position
    return "late" if position.step and position.step >= LATE_FROM * (position.steps - 1) else "early"


def _rewritten(call: Call, recipe: Recipe) -> Call:
    return wan.without_repeats(call) if recipe.rewrites else call


def _lora_form(recipe: Recipe) -> Hashable:
    """A merge writes to filters in whichever layout they have, so it is done again for the other."""
    if not recipe.loras:
        return None
    return recipe.loras, recipe.merged_loras, recipe.fair_lora_rounding, recipe.channels_last


def _filters_of(denoiser: torch.nn.Module) -> Iterator[_Filter]:
    for module in denoiser.modules():
        if isinstance(module, torch.nn.Conv2d) and type(module.weight) is torch.nn.Parameter:
            values = module.weight.data
            yield _Filter(module.weight, values, values.to(memory_format=torch.channels_last))
