"""Replays short denoiser calls as CUDA graphs, since launching their kernels takes longer than they run."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from farm_worker import blame
from farm_worker.calls.call import Call
from farm_worker.calls.device import synchronize
from farm_worker.speed.constants import constants_of
from farm_worker.speed.fallback import Fallback
from farm_worker.speed.overtaking import URGENT, note_replay
from farm_worker.speed.verifying.trials import HALF_TOLERANCE, distance, is_finite

MOST_GRAPHS = 48
MOST_SIGHTINGS = 100 * MOST_GRAPHS
CHECK_EVERY = 1000
"""A graph's first replay is compared with a plain run, and then one in so many."""
GRAPH_TOLERANCE = HALF_TOLERANCE


@dataclass
class Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    output: Any
    constants: list[torch.UntypedStorage]
    """A graph knows only addresses. This keeps a table that it reads alive, even if the model's cache lets it go."""
    replays_until_check: int = 0


class Graphs:
    """One graph for each layout of call.

    They share their working memory, and read the weights where those were when they were captured.
    """

    def __init__(self, run: Callable[[Call], Any], note: Callable[[str], None], *, urgent: bool = False) -> None:
        """`urgent` graphs hold a job's own work, which goes ahead of the denoiser's graph that runs beside it."""
        self._run = run
        self._urgent = urgent
        self._capturing = Fallback(note)
        self._graphs: OrderedDict[Hashable, Graph] = OrderedDict()
        self._sightings: Counter[Hashable] = Counter()
        self._take_stream_and_pool()

    def launch(self, call: Call, on_check: Callable[[float], None]) -> Callable[[], Any]:
        """Start a call, and return the way to get its output. `on_check` is told how far off a checked replay was."""
        graph = self._find(call)
        if graph and graph.replays_until_check:
            graph.replays_until_check -= 1
            return self._replay(graph, call)
        output = self._run(call)
        if graph and is_finite(output):
            error = distance(self._replay(graph, call)(), output)
            graph.replays_until_check = CHECK_EVERY
            if error > GRAPH_TOLERANCE:
                del self._graphs[call.layout]
            on_check(error)
        return lambda: output

    def _take_stream_and_pool(self) -> None:
        self._stream = torch.cuda.Stream(priority=URGENT if self._urgent else 0)
        self._pool = torch.cuda.graph_pool_handle()

    def _replay(self, graph: Graph, call: Call) -> Callable[[], Any]:
        """A replay has a stream of its own, so jobs can work beside it until its output is asked for."""
        jobs_stream = torch.cuda.current_stream()
        replay_stream = self._stream
        torch._foreach_copy_(graph.inputs, call.tensors)
        replay_stream.wait_stream(jobs_stream)
        with torch.cuda.stream(replay_stream):
            graph.graph.replay()
        if not self._urgent:
            note_replay(replay_stream)

        def get_output() -> Any:
            jobs_stream.wait_stream(replay_stream)
            return pytree.tree_map_only(torch.Tensor, torch.clone, graph.output)

        return get_output

    def _find(self, call: Call) -> Graph | None:
        if not call.is_plain or not all(tensor.is_cuda for tensor in call.tensors):
            return None  # its arguments could change unseen
        if call.layout in self._graphs:
            self._graphs.move_to_end(call.layout)
            return self._graphs[call.layout]
        if not self._capturing.allows(call.layout) or not self._was_seen_before(call):
            return None
        graph = self._try_to_capture(call)
        if graph:
            self._graphs[call.layout] = graph
        if len(self._graphs) > MOST_GRAPHS:
            self._graphs.popitem(last=False)
        return graph

    def _was_seen_before(self, call: Call) -> bool:
        """A call's first run compiles and plans its kernels, so it is captured at its second."""
        if len(self._sightings) > MOST_SIGHTINGS:
            self._sightings.clear()
        self._sightings[call.layout] += 1
        if self._sightings[call.layout] < 2:
            return False
        del self._sightings[call.layout]
        return True

    def _try_to_capture(self, call: Call) -> Graph | None:
        if self._waits_for_gpu(call):
            self._refuse(call, "It waits for the GPU part way through a call.")
            return None
        try:
            graph = self._capture(call)
        except RuntimeError as error:
            self._refuse(call, blame.describe(error))
            self._recover_from_failed_capture()
            return None
        self._capturing.worked(call.layout)
        return graph

    def _recover_from_failed_capture(self) -> None:
        """A capture that fails spoils its stream, and may leave the allocator and the generator capturing."""
        with suppress(RuntimeError):  # torch has closed the pool itself
            torch._C._cuda_endAllocateToPool(self._stream.device_index, self._pool)
        self._take_stream_and_pool()
        # Only a capture that ends well lets go of the generator. Until then, every random draw on the GPU raises.
        scratch = torch.zeros(1, device=self._stream.device)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self._stream, capture_error_mode="thread_local"):
            scratch.zero_()

    def _waits_for_gpu(self, call: Call) -> bool:
        """Run the call to see if it reads values back from the GPU, which can't be captured."""
        torch.cuda.set_sync_debug_mode("error")
        try:
            self._run(call)
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return False

    def _refuse(self, call: Call, cause: str) -> None:
        self._capturing.failed(call.layout, f"No CUDA graphs for some calls of the {call.denoiser.name}. {cause}")

    def _capture(self, call: Call) -> Graph:
        """This doesn't use `torch.cuda.graph`, which collects garbage and empties the allocator first."""
        leaves = [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in call.leaves]
        static_call = call.with_leaves(leaves)
        constants = constants_of(lambda: self._run(static_call))
        graph = torch.cuda.CUDAGraph()
        synchronize(call.tensors[0].device)
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = self._run(static_call)
            finally:
                graph.capture_end()
        return Graph(graph, static_call.tensors, output, constants)
