"""A job's denoiser outputs, kept so that another worker can call the pipeline from the top and skip the work.

Solver history and random state then rebuild themselves, so none of this is specific to a model.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch.utils import _pytree as pytree

from farm_worker.calls.job_thread import Answer
from farm_worker.calls.seam import Call

SAMPLES = 256
TOLERANCE = 2e-2
"""Relative L2 between sampled inputs. Another GPU's rounding gives about 2e-3, and another seed 1.4."""
BUFFER_BYTES = 2**27
"""Entries wait on the device, so that recording never makes the host wait for it."""


@dataclass(frozen=True)
class ModelConfig:
    """One call: enough of its inputs to know it again, and its output."""

    layout: str
    samples: torch.Tensor
    leaves: list[torch.Tensor | None]
    structure: str


Sink = Callable[[int, list[ModelConfig]], bool]
"""Takes the entries from a call on. Returns False if the store lags too far behind to take more."""


def _layout(call: Call) -> str:
    return f"{call.denoiser.name} {[list(tensor.shape) for tensor in call.tensors]}"


@lru_cache(256)
def _places(count: int, device: torch.device) -> torch.Tensor:
    """A prime stride, so that the samples don't all fall in one column."""
    return torch.arange(SAMPLES, device=device) * 2_147_483_647 % count


def _sample(call: Call) -> list[torch.Tensor]:
    return [tensor.take(_places(tensor.numel(), tensor.device)) for tensor in filter(torch.numel, call.tensors)]


def _on_host(samples: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([row.cpu().float() for row in samples]).nan_to_num(0, 1e9, -1e9)


class Journal:
    """It records nothing until it is opened."""

    def __init__(self, device: torch.device, flush_seconds: float) -> None:
        self._device, self._flush_seconds = device, flush_seconds
        self._sink: Sink | None = None
        self._earlier: Iterator[ModelConfig] = iter(())
        self._buffer: list[tuple[str, list[torch.Tensor], list[torch.Tensor | None], pytree.TreeSpec]] = []
        self._bytes = self._calls = 0
        self._flushed_at = time.monotonic()

    def open(self, earlier: Iterator[ModelConfig], sink: Sink | None) -> None:
        """Start on a pipeline call. What is unflushed of the last one is dropped: its frames supersede it."""
        self._earlier, self._sink, self._buffer = earlier, sink, []
        self._bytes = self._calls = 0
        self._flushed_at = time.monotonic()

    def replay(self, call: Call) -> Answer | None:
        """The recorded answer, if this is the call that was recorded. After one miss, the rest is useless."""
        entry = next(self._earlier, None)
        if entry is None or entry.layout != _layout(call) or not _close(entry.samples, _on_host(_sample(call))):
            self._earlier = iter(())
            return None
        self._calls += 1
        leaves = [None if leaf is None else leaf.to(self._device, copy=True) for leaf in entry.leaves]
        return Answer(pytree.tree_unflatten(leaves, pytree.treespec_loads(entry.structure)))

    def record(self, call: Call, output: Any) -> None:
        if self._sink is None:
            return
        leaves, structure = pytree.tree_flatten(output)
        if not call.is_plain or not all(leaf is None or isinstance(leaf, torch.Tensor) for leaf in leaves):
            self.open(iter(()), None)  # live state, such as a cache, can't be played back
            return
        # Copies, since pipelines change the output in place.
        kept = [None if leaf is None else leaf.clone() for leaf in leaves]
        self._buffer.append((_layout(call), _sample(call), kept, structure))
        self._bytes += sum(leaf.nbytes for leaf in kept if leaf is not None)
        self._calls += 1
        if time.monotonic() - self._flushed_at >= self._flush_seconds or self._bytes > BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        """If the store can't keep up, recording ends for this pipeline call; what was stored stays good."""
        entries = [
            ModelConfig(
                layout,
                _on_host(samples),
                pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, kept),
                pytree.treespec_dumps(structure),
            )
            for layout, samples, kept, structure in self._buffer
        ]
        if self._sink and entries and not self._sink(self._calls - len(entries), entries):
            self._sink = None
        self._buffer, self._bytes, self._flushed_at = [], 0, time.monotonic()


def _close(recorded: torch.Tensor, seen: torch.Tensor) -> bool:
    return bool(((recorded - seen).norm(dim=1) <= TOLERANCE * recorded.norm(dim=1) + 1e-6).all())


def write_chunk(path: Path, header: str, entries: Sequence[ModelConfig]) -> None:
    tensors, index = {}, []
    for number, entry in enumerate(entries):
        tensors[f"{number}.samples"] = entry.samples
        tensors |= {f"{number}.{i}": leaf.contiguous() for i, leaf in enumerate(entry.leaves) if leaf is not None}
        # A solver may round differently on another memory layout, so that is kept too.
        strides = [None if leaf is None else leaf.stride() for leaf in entry.leaves]
        index.append([entry.layout, entry.structure, strides])
    path.write_bytes(save(tensors, {"header": header, "index": json.dumps(index)}))


def read_chunks(chunks: Mapping[int, Path], header: str) -> Iterator[ModelConfig]:
    """Entries from call 0 on, out of chunks keyed by their first call. It ends at a gap, damage or another header.

    Inputs can't reveal other weights, which is why the header must match exactly.
    """
    expected = 0
    try:
        for first, following in pairwise([*sorted(chunks), 2**62]):
            with safe_open(chunks[first], "pt") as chunk:
                if chunk.metadata()["header"] != header or first != expected:
                    return
                index = json.loads(chunk.metadata()["index"])[: following - first]
                for number, (layout, structure, strides) in enumerate(index):
                    leaves = [
                        None if stride is None else _laid_out(chunk.get_tensor(f"{number}.{i}"), stride)
                        for i, stride in enumerate(strides)
                    ]
                    yield ModelConfig(layout, chunk.get_tensor(f"{number}.samples"), leaves, structure)
                expected += len(index)
    except (SafetensorError, OSError):
        return


def _laid_out(tensor: torch.Tensor, stride: list[int]) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, stride, dtype=tensor.dtype).copy_(tensor)
