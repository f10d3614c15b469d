"""One rank's state during a split call, which the operator inside compiled code can't be handed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import combinations_with_replacement
from typing import Any

from torch import Tensor

from farm_worker.speed.recipe import Recipe
from farm_worker.speed.sequence.errors import SplitFailed, Unsplittable
from farm_worker.speed.sequence.group import Alone, Group
from farm_worker.speed.sequence.shares import can_share, token_shares


@dataclass
class Scope:
    group: Group | Alone
    recipe: Recipe
    block: str = ""
    """The name of the block that is running."""
    _streams: set[int] = field(default_factory=set)
    """The whole length of each kind of token that has been split, such as the picture's and the prompt's."""

    def take_share(self, tensor: Tensor, axis: int) -> Tensor:
        tokens = tensor.shape[axis]
        if not can_share(tokens, self.group.size):
            raise Unsplittable(f"{tokens} tokens are too few for {self.group.size} GPUs.")
        self._streams.add(tokens)
        share: Tensor = tensor.split(token_shares(tokens, self.group.size), axis)[self.group.rank]
        # Compiled code is specialised on strides and offsets, and a fresh tensor's are the same on every rank.
        return share.new_empty(share.shape).copy_(share)

    def meet(self, step: str, value: Any) -> list[Any]:
        """Return every rank's value, once all have come to the same step of the same block."""
        place = f"{step} in {self.block or 'the model'}"
        places, values = zip(*self.group.share([place, value]), strict=True)
        if len(set(places)) > 1:
            raise SplitFailed(f"Its ranks were out of step, at {' and '.join(sorted(set(places)))}.")
        return list(values)

    def lengths_by_rank(self, step: str, lengths: Sequence[int]) -> list[list[int]]:
        """For each of this rank's numbers of tokens, that of every rank."""
        if isinstance(self.group, Alone):
            return [self._likely_lengths(length) for length in lengths]
        return [list(by_rank) for by_rank in zip(*self.meet(step, lengths), strict=True)]

    def streams_in(self, length: int) -> list[list[int]]:
        """The shares of the one or two streams that this rank's length is likely made of, shortest first."""
        shares = [token_shares(tokens, self.group.size) for tokens in sorted(self._streams)]
        for count in (1, 2):
            for streams in combinations_with_replacement(shares, count):
                if sum(stream[self.group.rank] for stream in streams) == length:
                    return list(streams)
        return []

    def _likely_lengths(self, length: int) -> list[int]:
        by_rank = [sum(shares) for shares in zip(*self.streams_in(length), strict=True)]
        return by_rank or [length] * self.group.size


current: ContextVar[Scope | None] = ContextVar("sequence_scope", default=None)


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    token = current.set(scope)
    try:
        yield
    finally:
        current.reset(token)


def is_shared(lengths: Sequence[int]) -> bool:
    """Whether the ranks hold shares of some tokens, and not all of them each. See `token_shares`."""
    return len(set(lengths)) > 1
