"""Replays a job's own small work as a CUDA graph: encoding its prompt, or decoding a small picture.

Launching that work's kernels takes longer than they run, and the loop can start no other call meanwhile.
"""

from collections.abc import Callable, Hashable
from typing import Any

import structlog
import torch
from torch.utils import _pytree as pytree

from farm_worker.calls.call import Call, Denoiser, Position
from farm_worker.calls.job_thread import autocast_mode
from farm_worker.speed.graphs import Graphs

MOST_VALUES = 2**20
"""In a tensor of the output, as in a picture of 512x680. A graph keeps its working memory, which grows with that."""
MOST_LAYOUTS = 8
log = structlog.get_logger()


class Replayer:
    """Stands in for one function of weights that stay where they are.

    A replay must equal a plain run bit for bit, so that no result depends on what a worker has seen before.
    """

    def __init__(self, name: str, work: Callable[..., Any]) -> None:
        self._module = Denoiser(name, class_name=name, parameter_names=(), device_type="cuda")
        self._work = work
        self._graphs = Graphs(self._run, note=lambda text: log.info("not_replayed", cause=text), urgent=True)
        self._replayable: set[Hashable] = set()
        self._is_exact = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self._module, args, kwargs, autocast_mode("cuda"), Position(), ordinal=0)
        if self._is_exact and call.layout in self._replayable:
            get_output = self._graphs.launch(_without_generators(call), self._on_check)
            return get_output()

        random_states = _random_states(call)
        output = self._run(call)
        drew_noise = not all(map(torch.equal, random_states, _random_states(call)))
        if len(self._replayable) < MOST_LAYOUTS and _is_small(output) and not drew_noise:
            self._replayable.add(call.layout)
        return output

    def _run(self, call: Call) -> Any:
        return self._work(*call.args, **call.kwargs)

    def _on_check(self, error: float) -> None:
        if error:
            self._is_exact = False
            log.info("not_replayed", cause=f"A replay of the {self._module.name} differed from a plain run.")


def _random_states(call: Call) -> list[torch.Tensor]:
    given = [leaf.get_state() for leaf in call.leaves if isinstance(leaf, torch.Generator)]
    return [torch.get_rng_state(), torch.cuda.get_rng_state(), *given]


def _without_generators(call: Call) -> Call:
    """Pipelines give their VAE a generator, though few VAEs draw from it."""
    return call.with_leaves([None if isinstance(leaf, torch.Generator) else leaf for leaf in call.leaves])


def _is_small(output: Any) -> bool:
    """Whether it is a few values. Anything but a tensor, such as a cache, could hold the graph's own memory."""
    leaves = [leaf for leaf in pytree.tree_leaves(output) if leaf is not None]
    return all(isinstance(leaf, torch.Tensor) and leaf.numel() <= MOST_VALUES for leaf in leaves)
