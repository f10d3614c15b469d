"""A job's denoiser outputs, kept so that another worker can render from the top and skip the work.

Solver history and random state then rebuild themselves, so none of this is specific to a model.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch.utils import _pytree as pytree

from farm_worker.calls.call import Call
from farm_worker.calls.job_thread import Answer

SAMPLES = 256
"""How many values of each input are kept."""
SAMPLE_STRIDE = 2_147_483_647
"""A prime, so that the samples don't all fall in one column."""
TOLERANCE = 2e-2
"""Relative L2 between sampled inputs.

Another GPU's rounding gives about 2e-3, and another seed 1.4.
"""
BUFFER_BYTES = 2**27
"""Entries wait on the device, so that recording never makes the host wait for it."""


@dataclass(frozen=True)
class JournalEntry:
    """One call: enough of its inputs to know it again, and its output."""

    signature: str
    samples: torch.Tensor
    leaves: list[torch.Tensor | None]
    structure: str

    @property
    def output_bytes(self) -> int:
        return _bytes_of(self.leaves)


class _OnDevice(NamedTuple):
    """An entry that waits to be flushed."""

    signature: str
    samples: list[torch.Tensor]
    leaves: list[torch.Tensor | None]
    structure: pytree.TreeSpec

    def to_host(self) -> JournalEntry:
        leaves = [None if leaf is None else leaf.cpu() for leaf in self.leaves]
        return JournalEntry(self.signature, _on_host(self.samples), leaves, pytree.treespec_dumps(self.structure))


Sink = Callable[[int, list[JournalEntry]], bool]
"""Takes the entries from a call on. Returns False if the store lags too far behind to take more."""


class Journal:
    """Records and replays the calls of one window at a time. It does neither until it is opened."""

    def __init__(self, device: torch.device, flush_seconds: float = 0, *, skips_steps: bool = False) -> None:
        """With `skips_steps`, each entry names its step.

        Another worker's step cache may skip other steps, and the inputs of neighbouring steps look alike.
        """
        self._skips_steps = skips_steps
        self._device = device
        self._flush_seconds = flush_seconds
        self.close()

    def open(self, earlier: Iterable[JournalEntry] = (), sink: Sink | None = None) -> None:
        """Start on a window, with what an earlier attempt recorded of it."""
        self._earlier = iter(earlier)
        self._sink = sink
        self._calls = 0
        self._empty_buffer()

    def close(self) -> None:
        """Drop what is unflushed, as when a window's frames supersede it."""
        self.open()

    def replay(self, call: Call) -> Answer | None:
        """The recorded answer, if this is the call that was recorded.

        After one miss, the rest is useless.
        """
        entry = next(self._earlier, None)
        if entry is None or entry.signature != self._signature(call) or not _has_inputs_of(entry, call):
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
            self.close()  # live state, such as a cache, can't be played back
            return
        # Copies, since pipelines change the output in place.
        copies = [None if leaf is None else leaf.clone() for leaf in leaves]
        self._buffer.append(_OnDevice(self._signature(call), _sample(call), copies, structure))
        self._buffered_bytes += _bytes_of(copies)
        self._calls += 1
        due = time.monotonic() - self._flushed_at >= self._flush_seconds
        if due or self._buffered_bytes > BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        """Pass the buffer to the sink.

        If that lags, recording ends for this window; what is stored stays good.
        """
        entries = [entry.to_host() for entry in self._buffer]
        if self._sink and entries:
            taken = self._sink(self._calls - len(entries), entries)
            if not taken:
                self._sink = None
        self._empty_buffer()

    def _signature(self, call: Call) -> str:
        signature = f"{call.denoiser.name} {[list(shape) for shape in call.shapes]}"
        return f"{signature} at step {call.position.step}" if self._skips_steps else signature

    def _empty_buffer(self) -> None:
        self._buffer: list[_OnDevice] = []
        self._buffered_bytes = 0
        self._flushed_at = time.monotonic()


def _bytes_of(leaves: Iterable[torch.Tensor | None]) -> int:
    return sum(leaf.nbytes for leaf in leaves if leaf is not None)


@lru_cache(256)
def _sampled_places(count: int, device: torch.device) -> torch.Tensor:
    return torch.arange(SAMPLES, device=device) * SAMPLE_STRIDE % count


def _sample(call: Call) -> list[torch.Tensor]:
    return [tensor.take(_sampled_places(tensor.numel(), tensor.device)) for tensor in call.tensors if tensor.numel()]


def _on_host(samples: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([row.cpu().float() for row in samples]).nan_to_num(0, 1e9, -1e9)


def _has_inputs_of(entry: JournalEntry, call: Call) -> bool:
    distances = (entry.samples - _on_host(_sample(call))).norm(dim=1)
    return bool((distances <= TOLERANCE * entry.samples.norm(dim=1) + 1e-6).all())


def write_chunk(path: Path, header: str, entries: Sequence[JournalEntry]) -> None:
    tensors = {}
    index = []
    for number, entry in enumerate(entries):
        tensors[f"{number}.samples"] = entry.samples
        for place, leaf in enumerate(entry.leaves):
            if leaf is not None:
                tensors[f"{number}.{place}"] = leaf.contiguous()
        # A solver may round differently on another memory layout, so that is kept too.
        strides = [None if leaf is None else leaf.stride() for leaf in entry.leaves]
        index.append([entry.signature, entry.structure, strides])
    path.write_bytes(save(tensors, {"header": header, "index": json.dumps(index)}))


def read_chunks(chunks: Mapping[int, Path], header: str) -> Iterator[JournalEntry]:
    """Entries from call 0 on, out of chunks keyed by their first call. It ends at a gap, damage or another header.

    Inputs can't reveal other weights, which is why the header must match exactly.
    """
    expected = 0
    try:
        for first, following in pairwise([*sorted(chunks), sys.maxsize]):
            with safe_open(chunks[first], "pt") as chunk:
                metadata = chunk.metadata() or {}
                if metadata["header"] != header or first != expected:
                    return
                index = json.loads(metadata["index"])[: following - first]
                for number, description in enumerate(index):
                    yield _read_entry(chunk, number, *description)
                expected += len(index)
    except (SafetensorError, OSError, KeyError, ValueError):
        return


def _read_entry(chunk: Any, number: int, signature: str, structure: str, strides: list[Any]) -> JournalEntry:
    leaves: list[torch.Tensor | None] = []
    for place, stride in enumerate(strides):
        if stride is None:
            leaves.append(None)
            continue
        stored = chunk.get_tensor(f"{number}.{place}")
        leaves.append(torch.empty_strided(stored.shape, stride, dtype=stored.dtype).copy_(stored))
    return JournalEntry(signature, chunk.get_tensor(f"{number}.samples"), leaves, structure)
