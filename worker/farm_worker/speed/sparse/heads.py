"""The inputs of one attention, and the interface of the two implementations that take them."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

SAMPLES = 64
"""Queries of each head that the check computes exactly."""
DENSE = 0
"""In place of a head's number of blocks: it is left to the dense kernel."""


@dataclass(frozen=True)
class Heads:
    """The query, key and value are rows by tokens by heads by channels, contiguous, and may be in FP8."""

    query: Tensor
    key: Tensor
    value: Tensor
    score_scale: Tensor
    """Rows by heads: what turns a dot product into the softmax's input."""
    value_scale: Tensor
    """Rows by heads."""
    key_counts: Tensor
    """How many keys each row has. The rest are padding."""
    mean_value: Tensor | None = None
    """Rows by 1 by heads by channels. It was taken off the values, and will be added to the output."""

    @property
    def output_dtype(self) -> torch.dtype:
        return output_dtype(self.query)


def output_dtype(query: Tensor) -> torch.dtype:
    return torch.bfloat16 if query.dtype.itemsize == 1 else query.dtype


class Sampled(NamedTuple):
    """Squared lengths, each of rows by heads by counts by samples."""

    errors: Tensor
    """Of the difference from the exact output."""
    sizes: Tensor
    """Of the exact output, with its mean value. It has one count."""


class Blocks(Protocol):
    """Heads whose keys have been pooled, and whose blocks have been scored."""

    def query_deviations(self) -> Tensor:
        """Each query's squared distance from its block's mean: rows by heads by pooled slots."""

    def sample(self, slots: Tensor, counts: Tensor) -> Sampled:
        """Compare each head's `SAMPLES` slots at several numbers of blocks with the last, which is all of them."""

    def attend(self, counts: Tensor) -> Tensor:
        """The output, given the number of blocks for each row and head. That of a `DENSE` head is undefined."""
