"""Runs the parts of a pipeline that are neither a denoiser nor the VAE, such as its text encoders."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch.nn import Module

from farm_worker.calls.job_thread import on_loop_thread
from farm_worker.speed.overtaking import overtake
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.replayer import Replayer

MOST_REPLAYED_WEIGHTS = 10**9
"""CLIP's largest text encoder has fewer. Models with a larger one make calls too long for a graph to matter."""
_may_replay: ContextVar[bool] = ContextVar("may_replay", default=False)


class SideModels:
    """Making one moves those parts' calls to the loop's thread."""

    def __init__(self, modules: Mapping[str, Module]) -> None:
        self._small_text_encoders = {name for name, module in modules.items() if _is_small_text_encoder(name, module)}
        self._replayers: dict[str, Replayer] = {}
        for name, module in modules.items():
            vars(module)["_call_impl"] = partial(self._run, name, module._call_impl)

    @contextmanager
    def running_by(self, recipe: Recipe) -> Iterator[None]:
        """Around one job's use of them. A graph would not see a LoRA's layers come and go."""
        token = _may_replay.set(recipe.cuda_graphs and not recipe.loras)
        try:
            yield
        finally:
            _may_replay.reset(token)

    def release(self) -> None:
        self._replayers.clear()

    def _run(self, name: str, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _may_replay.get() and name in self._small_text_encoders:
            if name not in self._replayers:
                self._replayers[name] = Replayer(name, work)
            work = self._replayers[name]
        return on_loop_thread(overtake, work, *args, **kwargs)


def _is_small_text_encoder(name: str, module: Module) -> bool:
    if not name.startswith("text_encoder"):
        return False
    return sum(weight.numel() for weight in module.parameters()) < MOST_REPLAYED_WEIGHTS
