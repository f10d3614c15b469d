"""Runs calls on this process's device, with the denoisers in the form that a recipe asks for."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from farm_worker import blame
from farm_worker.calls.call import Call
from farm_worker.calls.device import raise_if_device_error
from farm_worker.calls.executor import Launched, StockExecutor
from farm_worker.speed import fp8, wan
from farm_worker.speed.echo import first_attention
from farm_worker.speed.fallback import Fallback
from farm_worker.speed.graphs import Graphs
from farm_worker.speed.recipe import STOCK, Recipe
from farm_worker.speed.regions import SPEED_ERRORS, Regions, blocks_of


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
    def __init__(
        self,
        denoisers: Mapping[str, Any],
        loras: LoraHost,
        note: Callable[[str], None],
    ) -> None:
        self._denoisers = list(denoisers.values())
        self._loras = loras
        self._note = note
        self._stock = StockExecutor(denoisers)
        self._regions = Regions(block for denoiser in self._denoisers for block in blocks_of(denoiser))
        self._compiling = Fallback(note)
        self._recipe = STOCK
        self._is_prepared = True
        self._attention_backend: str | None = None
        self._filters: list[_Filter] = []
        self._graphs: dict[Recipe, Graphs] = {}
        self._has_fp8_copies = False

    def prepare(self, recipe: Recipe) -> None:
        if self._is_prepared and recipe == self._recipe:
            return
        self._is_prepared = False  # until every step below has worked
        self._loras.remove_loras()
        self._regions.use(recipe)
        self._lay_out_filters(channels_last=recipe.channels_last)
        self._use_attention_backend(recipe.attention_backend)
        if recipe.loras:
            self._loras.apply_loras(recipe, self._weight_changed)
        if recipe.fp8_linear:
            self._has_fp8_copies = True
        self._recipe = recipe
        self._is_prepared = True

    def launch(self, call: Call, *, replayable: bool) -> Launched:
        if not self._recipe.compiled:
            return Launched.done(self._stock.run(call))
        lean_call = wan.without_repeats(call)
        layout = (self._recipe.for_compiler, lean_call.layout)
        if not self._compiling.allows(layout):
            return self._launch_uncompiled(call)
        try:
            launched = self._launch_compiled(lean_call, replayable=replayable)
        except SPEED_ERRORS as error:
            raise_if_device_error(error)
            cause = blame.describe(error)
        else:
            self._compiling.worked(layout)
            return launched
        launched = self._launch_uncompiled(call)  # if this raises too, the fault was the job's
        self._compiling.failed(
            layout,
            f"Some calls ran uncompiled, since compiling failed. {cause}",
        )
        return launched

    def missing_bytes(self, recipe: Recipe) -> int:
        """What a recipe needs on the device, beside the weights, that isn't there yet."""
        if recipe.fp8_linear and not self._has_fp8_copies:
            return fp8.bytes_of_copies(self._denoisers)
        return 0

    def release(self) -> None:
        """Let go of all that it holds on the device. The prepared recipe must have no speed-ups."""
        self._filters = []
        self._graphs = {}
        self._has_fp8_copies = False
        first_attention.forget()

    def _launch_compiled(self, call: Call, *, replayable: bool) -> Launched:
        first_attention.listening = not replayable
        if not (replayable and self._recipe.cuda_graphs):
            return Launched.done(self._stock.run(call), compiled=True)
        key = self._recipe.without_loras
        if key not in self._graphs:
            self._graphs[key] = Graphs(self._stock.run, self._note)
        return Launched(self._graphs[key].launch(call), compiled=True)

    def _launch_uncompiled(self, call: Call) -> Launched:
        self._regions.use(STOCK)
        try:
            return Launched.done(self._stock.run(call))
        finally:
            self._regions.use(self._recipe)

    def _lay_out_filters(self, *, channels_last: bool) -> None:
        """Channels-last is the layout that tensor cores read."""
        if channels_last and not self._filters:
            self._filters = [found for denoiser in self._denoisers for found in _filters_of(denoiser)]
        for found in self._filters:
            found.weight.data = found.channels_last if channels_last else found.as_loaded

    def _use_attention_backend(self, name: str | None) -> None:
        if name == self._attention_backend:
            return
        for denoiser in self._denoisers:
            if name is None:
                denoiser.reset_attention_backend()
            else:
                denoiser.set_attention_backend(name)
        self._attention_backend = name

    def _weight_changed(self, weight: Tensor) -> None:
        """Its FP8 copy is stale now, and so is any graph that reads one."""
        fp8.forget_copy(weight)
        self._graphs = {recipe: graphs for recipe, graphs in self._graphs.items() if not recipe.fp8_linear}


def _filters_of(denoiser: torch.nn.Module) -> Iterator[_Filter]:
    for module in denoiser.modules():
        if isinstance(module, torch.nn.Conv2d) and type(module.weight) is torch.nn.Parameter:
            values = module.weight.data
            yield _Filter(module.weight, values, values.to(memory_format=torch.channels_last))
