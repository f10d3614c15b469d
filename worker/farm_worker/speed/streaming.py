"""Runs models that don't fit the device. Their weights stay on the host, and the device holds copies.

A block gets its copies just before it runs, outside its compiled code, and keeps them while there is
room. FP8 code leaves only their FP8 form behind. The host's weights are never changed, so any recipe
can follow any other.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from farm_worker.calls.device import capacity_bytes, free_bytes
from farm_worker.speed.fp8 import stand_in, watching_reads
from farm_worker.speed.uploader import stored_bytes, uploader_for

Code = Callable[..., Any]

WORKING_BYTES = 6 * 2**30
WORKING_SHARE = 0.25
ACTIVATION_COPIES = 12
"""An uncompiled block needs about this many times the size of its input to compute in."""
GOLDEN_RATIO = 0.618034
"""Its multiples' fractions are spread evenly, however many of the lowest are taken."""
_BLOCK_ATTRIBUTE = "_streamed_block"
_streamers: WeakSet["Streamer"] = WeakSet()


def working_bytes(capacity: int) -> int:
    """What weights must leave free to compute in."""
    return min(WORKING_BYTES, int(WORKING_SHARE * capacity))


class _Slot(NamedTuple):
    """A place where a layer holds a weight, and the host's weight that belongs there."""

    parameters: dict[str, Any]
    name: str
    weight: Tensor


@dataclass
class _Copies:
    """One block's weights on the device."""

    originals: list[Tensor]
    weights: list[Tensor]
    in_fp8: set[int] = field(default_factory=set)
    """The positions of those that are stand-ins, which only FP8 code can read."""

    def are_of(self, slots: Sequence[_Slot]) -> bool:
        return [id(weight) for weight in self.originals] == [id(slot.weight) for slot in slots]


@dataclass(eq=False)
class _Block:
    streamer: "Streamer"
    module: Module
    denoiser: Module | None
    rank: float
    """Of one denoiser's blocks, those of the highest rank stay."""

    def slots(self) -> list[_Slot]:
        """They are looked up for each run, since LoRAs come and go."""
        return [
            _Slot(layer._parameters, name, weight)
            for layer in self.module.modules()
            for name, weight in layer._parameters.items()
            if weight is not None and weight.is_cpu
        ]


class Streamer:
    """Decides which of one model's blocks have their weights on the device."""

    def __init__(self, device: torch.device, *, keeps: bool = True, reads_ahead: bool = True) -> None:
        self._keeps = keeps
        """Whether copies may stay after their block has run."""
        self._device = device
        self._most_in_flight = 2 if reads_ahead else 1
        self._in_flight: deque[Any] = deque()
        """An event for the end of each of the latest runs that needed an upload."""
        self._kept: dict[_Block, _Copies] = {}
        self._working_bytes = working_bytes(capacity_bytes(device))
        self._largest_block_bytes = 0
        self._spare_bytes = 0
        """What the latest run needed free."""
        self._running_denoiser: Module | None = None
        _streamers.add(self)

    def add(self, modules: Sequence[Module], *, denoiser: Module | None) -> None:
        """Stream the blocks of one component, given in the order in which they run.

        Those that stay are spread evenly from the first on, so each upload has others' work to hide behind.
        """
        for index, module in enumerate(modules):
            block = _Block(self, module, denoiser, rank=-(index * GOLDEN_RATIO % 1))
            vars(module)[_BLOCK_ATTRIBUTE] = block
            module._compiled_call_impl = around(module, None)
            if denoiser is not None:
                size = sum(map(stored_bytes, module.parameters()))
                self._largest_block_bytes = max(self._largest_block_bytes, size)

    def clear(self) -> bool:
        """Drop every copy, and return whether there were any."""
        had_copies = bool(self._kept)
        self._kept.clear()
        return had_copies

    @contextmanager
    def keeping_nothing(self) -> Iterator[None]:
        """Leave the whole device to a job's activations."""
        kept_before = self._keeps
        self._keeps = False
        self.clear()
        try:
            yield
        finally:
            self._keeps = kept_before

    def forget(self, weight: Tensor) -> None:
        for block, copies in list(self._kept.items()):
            if any(original is weight for original in copies.originals):
                del self._kept[block]

    def run(self, block: _Block, work: Callable[[], Any], input_bytes: int, *, fp8: bool) -> Any:
        """Run a block with its weights on the device."""
        if block.denoiser is not None:
            self._running_denoiser = block.denoiser
        self._expect(input_bytes)
        slots = block.slots()
        if self._has_copies(block, slots, fp8=fp8):
            output, is_right = _run_on(self._kept[block], slots, work)
            if is_right:
                return output
            del output
        return self._upload_and_run(block, slots, work)

    def _has_copies(self, block: _Block, slots: list[_Slot], *, fp8: bool) -> bool:
        copies = self._kept.get(block)
        if copies is None or not copies.are_of(slots):
            return False
        return fp8 or not copies.in_fp8

    def _upload_and_run(self, block: _Block, slots: list[_Slot], work: Callable[[], Any]) -> Any:
        self._kept.pop(block, None)
        while len(self._in_flight) >= self._most_in_flight:
            self._in_flight.popleft().synchronize()  # its memory is free for this block then
        originals = [slot.weight for slot in slots]
        self._make_room(sum(map(stored_bytes, originals)))
        uploaded = uploader_for(self._device).upload(originals)
        copies = _Copies(originals, list(map(_as_parameter, uploaded, originals)))
        del uploaded

        output, _ = _run_on(copies, slots, work)
        ended = torch.get_device_module(self._device).Event()
        ended.record()
        self._in_flight.append(ended)
        if self._keeps:
            self._kept[block] = copies
        del copies
        self._make_room(self._spare_bytes)
        return output

    def _expect(self, input_bytes: int) -> None:
        """Make room for the activations of a block, if they are larger than the last one's."""
        activations = max(self._working_bytes, ACTIVATION_COPIES * input_bytes)
        spare = activations + self._most_in_flight * self._largest_block_bytes
        if spare > self._spare_bytes:
            self._make_room(spare)
        self._spare_bytes = spare

    def _make_room(self, size: int) -> None:
        while self._kept and free_bytes(self._device) < size:
            del self._kept[min(self._kept, key=self._worth)]

    def _worth(self, block: _Block) -> tuple[bool, bool, float]:
        """A text encoder goes first, since it runs once a job. Then goes an idle expert."""
        return block.denoiser is not None, block.denoiser is self._running_denoiser, block.rank


def around(module: Module, code: Code | None, *, fp8: bool = False) -> Code | None:
    """Wrap code that runs a block, so that it finds the block's weights on the device.

    None stands for the module's stock code. For a module that isn't streamed, `code` is returned as it is.
    """
    block: _Block | None = vars(module).get(_BLOCK_ATTRIBUTE)
    if block is None:
        return code

    def run_streamed(*args: Any, **kwargs: Any) -> Any:
        work = partial(code or module._call_impl, *args, **kwargs)
        return block.streamer.run(block, work, _first_tensor_bytes(args, kwargs), fp8=fp8)

    return run_streamed


def forget(weight: Tensor) -> None:
    """Drop the device's copy of a weight that has changed in place."""
    for streamer in _streamers:
        streamer.forget(weight)


def with_room(work: Code, /, *args: Any, **kwargs: Any) -> Any:
    """Do work that may need the memory that blocks are kept in, as decoding may. It must be safe to repeat."""
    try:
        return work(*args, **kwargs)
    except torch.OutOfMemoryError:
        cleared = [streamer.clear() for streamer in _streamers]
        if not any(cleared):
            raise
    return work(*args, **kwargs)


def _run_on(copies: _Copies, slots: list[_Slot], work: Callable[[], Any]) -> tuple[Any, bool]:
    """Run a block, then keep only the FP8 form of each weight that it read in FP8.

    Returns its output, and whether that is right. It may not be if a stand-in wasn't read in FP8: other
    inputs or a LoRA can lead to other code, which wanted the 16-bit values.
    """
    with _holding(slots, copies.weights), watching_reads() as was_read:
        output = work()
    read = {position for position, weight in enumerate(copies.weights) if was_read(weight)}
    for position in read - copies.in_fp8:
        weight = copies.weights[position]
        copies.weights[position] = _as_parameter(stand_in(weight), weight)
    is_right = copies.in_fp8 <= read
    copies.in_fp8 |= read
    return output, is_right


@contextmanager
def _holding(slots: list[_Slot], weights: list[Tensor]) -> Iterator[None]:
    try:
        for slot, weight in zip(slots, weights, strict=True):
            slot.parameters[slot.name] = weight
        yield
    finally:
        for slot in slots:
            slot.parameters[slot.name] = slot.weight


def _as_parameter(values: Tensor, like: Tensor) -> Tensor:
    """Compiled code checks both the class and the flag, and would compile again for another."""
    return Parameter(values, requires_grad=like.requires_grad)


def _first_tensor_bytes(args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    tensors = (value for value in chain(args, kwargs.values()) if isinstance(value, Tensor))
    return next((tensor.nbytes for tensor in tensors), 0)
