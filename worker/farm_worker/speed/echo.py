"""Reuses a call's first attention in the next call.

Guidance calls a denoiser twice on the same latents. Its first attention comes before the prompt, so it repeats.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class _Heard(NamedTuple):
    checksum: object
    output: Tensor


class Echo:
    def __init__(self) -> None:
        self.listening = False
        """Whether to look at the next attention.

        It is set only for a long call, since looking waits for the GPU.
        """
        self._heard: _Heard | None = None

    def __call__(
        self,
        attend: Callable[[], Tensor],
        inputs: Sequence[Tensor],
        scale: float | None,
    ) -> Tensor:
        if not self.listening:
            return attend()
        sums = [tensor.reshape(-1).view(torch.int32).sum(dtype=torch.int32) for tensor in inputs]
        checksum = (torch.stack(sums).tolist(), [tensor.shape for tensor in inputs], scale)
        heard = self._heard
        self.forget()
        if heard and heard.checksum == checksum:
            return heard.output
        output = attend()
        self._heard = _Heard(checksum, output.clone())  # compiled code writes over what it has used
        return output

    def forget(self) -> None:
        self.listening = False
        self._heard = None


first_attention = Echo()
