"""Guidance calls a denoiser twice on the same latents. Its first attention comes before the prompt, so it repeats."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Echo:
    def __init__(self) -> None:
        self.listening = False
        """Set before a long call, since looking makes the host wait for the GPU."""
        self._heard: tuple[object, Tensor] | None = None

    def __call__(self, attend: Callable[[], Tensor], inputs: Sequence[Tensor], scale: float | None) -> Tensor:
        if not self.listening:
            return attend()
        sums = torch.stack([part.reshape(-1).view(torch.int32).sum(dtype=torch.int32) for part in inputs]).tolist()
        mark, heard = (sums, [part.shape for part in inputs], scale), self._heard
        self.forget()
        if heard and heard[0] == mark:
            return heard[1]
        output = attend()
        self._heard = mark, output.clone()  # compiled code writes over what it has used
        return output

    def forget(self) -> None:
        self.listening, self._heard = False, None


first_attention = Echo()
