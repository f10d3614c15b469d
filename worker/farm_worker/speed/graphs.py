"""Replays short denoiser calls as CUDA graphs, since launching their kernels one by one takes longer than they run."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from farm_worker import blame
from farm_worker.calls import faults
from farm_worker.calls.seam import PLAIN, Call

MOST_GRAPHS = 48


@dataclass(frozen=True)
class Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    output: Any


def _key(call: Call) -> Hashable | None:
    """All that a graph bakes in. None for a call with arguments that could change unseen."""
    leaves, structure = call.flat
    if not call.is_plain or not all(tensor.is_cuda for tensor in call.tensors):
        return None
    layout = tuple(leaf if isinstance(leaf, PLAIN) else (leaf.shape, leaf.stride(), leaf.dtype) for leaf in leaves)
    return call.denoiser.name, call.autocast, pytree.treespec_pprint(structure), layout


class Graphs:
    """They share their working memory, and read the weights where those were when they were captured."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._graphs: OrderedDict[Hashable, Graph] = OrderedDict()
        self._sightings: Counter[Hashable] = Counter()
        self._refused: set[str] = set()
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def launch(self, call: Call) -> Callable[[], Any]:
        """A replay has a stream of its own, so that until its output is asked for, jobs can work beside it."""
        if (graph := self._find(call)) is None:
            output = call.run()
            return lambda: output
        jobs = torch.cuda.current_stream()
        torch._foreach_copy_(graph.inputs, call.tensors)
        self._stream.wait_stream(jobs)
        with torch.cuda.stream(self._stream):
            graph.graph.replay()

        def land() -> Any:
            jobs.wait_stream(self._stream)
            return pytree.tree_map_only(torch.Tensor, torch.clone, graph.output)

        return land

    def _find(self, call: Call) -> Graph | None:
        """A call's first run compiles and plans its kernels, so it is captured at its second."""
        if call.denoiser.name in self._refused or (key := _key(call)) is None:
            return None
        if key not in self._graphs:
            if len(self._sightings) > 100 * MOST_GRAPHS:
                self._sightings.clear()
            self._sightings[key] += 1
            if self._sightings[key] < 2 or not self._never_waits(call):
                return None
            del self._sightings[key]
            try:
                self._graphs[key] = self._capture(call)
            except RuntimeError as error:
                self._refuse(call, blame.describe(error))
                return None
            if len(self._graphs) > MOST_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def _never_waits(self, call: Call) -> bool:
        """A model that reads values back from the GPU can't be captured, and a capture that fails spoils the stream."""
        torch.cuda.set_sync_debug_mode("error")
        try:
            call.run()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            self._refuse(call, "It waits for the GPU part way through a call.")
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return call.denoiser.name not in self._refused

    def _refuse(self, call: Call, cause: str) -> None:
        self._refused.add(call.denoiser.name)
        self._note(f"No CUDA graphs for the {call.denoiser.name}. {cause}")

    def _capture(self, call: Call) -> Graph:
        """Not through `torch.cuda.graph`, which collects garbage and empties the allocator first."""
        own = call.with_leaves([leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in call.flat[0]])
        graph = torch.cuda.CUDAGraph()
        faults.synchronize(call.tensors[0].device)
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = own.run()
            finally:
                graph.capture_end()
        return Graph(graph, own.tensors, output)
