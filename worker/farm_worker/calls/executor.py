"""The interface of whatever runs a call, and the plainest executor: the denoisers as they were loaded."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

import torch

from farm_worker.calls.approximation import AttentionTally
from farm_worker.calls.call import Call
from farm_worker.calls.job_thread import without_gradients
from farm_worker.sharing import Sharing


class RecipeKey(Protocol):
    """What the loop needs of a `speed.recipe.Recipe`.

    Jobs whose recipes are equal take turns together.
    """

    @property
    def sharing(self) -> Sharing: ...

    @property
    def without_loras(self) -> Hashable: ...


RecipeT = TypeVar("RecipeT", bound=RecipeKey, contravariant=True)


@dataclass(frozen=True)
class Launched:
    """A call that has been started."""

    output: Callable[[], Any]
    """Gives the call's output. Until it is asked for, other work may run beside the call."""
    compiled: bool = False
    attention: AttentionTally | None = None
    """What sparse attention measured in it."""
    helped: bool = False
    """Other GPUs computed some of it, so its time says nothing of this one's speed."""

    @classmethod
    def done(cls, output: Any, *, compiled: bool = False) -> Self:
        return cls(lambda: output, compiled)


class Executor(Protocol[RecipeT]):
    def prepare(self, recipe: RecipeT) -> None:
        """Put the model into the form that a recipe asks for. This is called before every turn."""

    def launch(self, call: Call, *, replayable: bool) -> Launched:
        """Start a call by the prepared recipe.

        A `replayable` one is short enough to gain from a CUDA graph.
        """


class StockExecutor:
    """Runs calls on the denoisers as they are now, whatever the recipe."""

    def __init__(self, denoisers: Mapping[str, torch.nn.Module]) -> None:
        self._denoisers = denoisers

    def prepare(self, recipe: RecipeKey) -> None:
        return

    def launch(self, call: Call, *, replayable: bool) -> Launched:
        return Launched.done(self.run(call))

    def run(self, call: Call) -> Any:
        module = self._denoisers[call.denoiser.name]
        with without_gradients(call.denoiser.device_type, call.autocast):
            # The seam shadows `_call_impl` on the instance, so the class still has the real one.
            return type(module)._call_impl(module, *call.args, **call.kwargs)
