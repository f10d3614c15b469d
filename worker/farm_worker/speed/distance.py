"""How far a result is from the one that was wanted."""

import torch
from torch import Tensor


def relative_l2(found: Tensor, wanted: Tensor) -> float:
    """The length of the difference between two tensors, as a share of the wanted one's length."""
    length = wanted.float().norm().clamp_min(torch.finfo(torch.float32).tiny)
    return float((found.float() - wanted.float()).norm() / length)
