"""A linear layer whose weight stays packed as its file had it, and is unpacked for each call."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from farm_worker.runners.diffusers.checkpoints.stored import Stored, unpack


class PackedLinear(nn.Linear):
    """It computes in the dtype of its input.

    The weight is held as int8, whatever the bytes mean. Models take that for a quantized weight, so they don't cast
    their inputs to its dtype.
    """

    scale: Tensor | None

    def __init__(self, weight: Stored, *, has_bias: bool, compute_dtype: torch.dtype) -> None:
        out_features, in_features = weight.shape
        super().__init__(in_features, out_features, bias=has_bias, device="meta")
        self.weight = nn.Parameter(weight.packed, requires_grad=False)
        self.register_buffer("scale", weight.scale, persistent=False)
        self.encoding = weight.encoding
        self.compute_dtype = compute_dtype
        """Some models ask a quantized layer for this."""

    def unpacked(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        scale = None if self.scale is None else self.scale.to(device)
        return unpack(self.weight.to(device), self.encoding, (self.out_features, self.in_features), scale, dtype)

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_floating_point():
            raise TypeError("This model casts a layer's input to its weight's dtype, so it needs a 16-bit file.")
        bias = None if self.bias is None else self.bias.to(input.dtype)
        return functional.linear(input, self.unpacked(input.dtype, input.device), bias)
