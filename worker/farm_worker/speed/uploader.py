"""Copies weights to the device while it computes, through a few small buffers of pinned memory."""

from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

BUFFER_BYTES = 32 * 2**20
BUFFERS = 4
"""These are all the RAM that is pinned. The weights themselves stay pageable, or a map of their file."""


class _Buffer(NamedTuple):
    memory: Tensor
    sent: Any
    """An event: the device has read what was last put in."""


class Uploader:
    """It needs no thread. The caller runs ahead of the device, so it copies while earlier kernels run."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend = torch.get_device_module(device)
        self._stream = self._backend.Stream()
        self._buffers = deque(self._new_buffer() for _ in range(BUFFERS))

    def upload(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Copy weights to the device. Kernels that are launched after this wait for them."""
        with self._backend.stream(self._stream):
            copies = [self._copy(weight.detach()) for weight in weights]
        computing = self._backend.current_stream()
        computing.wait_stream(self._stream)
        for copy in copies:
            for tensor in stored_tensors(copy):
                if tensor.is_cuda:
                    tensor.record_stream(computing)  # so that it can be freed with kernels queued
        return copies

    def _copy(self, weight: Tensor) -> Tensor:
        if type(weight) is not Tensor or not weight.is_contiguous():
            return weight.to(self._device, copy=True)
        copy = torch.empty_like(weight, device=self._device)
        for source, target in zip(_pieces(weight), _pieces(copy), strict=True):
            self._buffers.rotate()
            buffer = self._buffers[0]
            buffer.sent.synchronize()
            staged = buffer.memory[: len(source)].copy_(source)
            target.copy_(staged, non_blocking=True)
            buffer.sent.record()
        return copy

    def _new_buffer(self) -> _Buffer:
        pinned = self._device.type == "cuda"
        memory = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        return _Buffer(memory, self._backend.Event())


@cache
def uploader_for(device: torch.device) -> Uploader:
    """All of a process's models share one."""
    return Uploader(device)


def stored_tensors(weight: Any) -> list[Tensor]:
    """The tensors that hold a weight's bytes. A quantized weight may wrap several."""
    if not hasattr(weight, "__tensor_flatten__"):
        return [weight]
    names, _ = weight.__tensor_flatten__()
    return [tensor for name in names for tensor in stored_tensors(getattr(weight, name))]


def stored_bytes(weight: Tensor) -> int:
    return sum(tensor.nbytes for tensor in stored_tensors(weight))


def _pieces(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.view(-1).view(torch.uint8).split(BUFFER_BYTES)  # type: ignore[no-any-return]
