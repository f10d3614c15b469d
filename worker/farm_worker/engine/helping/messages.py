"""What an owner and its helpers say to each other.

Calls and outputs travel as bytes of their own, so that only an engine's main thread touches its device.
"""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm_worker.calls.approximation import AttentionTally
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.sequence.launcher import Split


@dataclass(frozen=True)
class Offer:
    """A helper's first message."""

    attempt_id: str
    worker: str
    identity: tuple[str, ...]
    """Its model's, which must equal the owner's."""


@dataclass(frozen=True)
class Compute:
    """Compute a whole call."""

    recipe: Recipe
    call: bytes


@dataclass(frozen=True)
class ComputeShare:
    """Compute a call together with the other ranks of the group that was formed last."""

    split: Split
    call: bytes
    patience: float
    """The seconds for which a silent rank is waited for."""


Order = Compute | ComputeShare
"""A helper has at most one at a time, and answers it with `Done`."""


@dataclass(frozen=True)
class Compiling:
    """The answer to the present order will be long in coming."""


@dataclass(frozen=True)
class Done:
    seconds: float
    output: bytes | None = None
    """Of a group's ranks, only the first sends it."""
    compiled: bool = False
    attention: AttentionTally | None = None
    split_failed: bool = False


@dataclass(frozen=True)
class Form:
    """Meet the other ranks of a new group in that folder, and answer `Formed`. Orders may come meanwhile."""

    folder: Path
    rank: int
    size: int


@dataclass(frozen=True)
class Formed:
    folder: Path
    succeeded: bool


@dataclass(frozen=True)
class Disband:
    """Leave the group."""


@dataclass(frozen=True)
class Farewell:
    """The owner sends a helper away."""

    cause: str
    lasting: bool = False


@dataclass(frozen=True)
class Closed:
    """The channel's own last message."""


Message = Offer | Order | Compiling | Done | Form | Formed | Disband | Farewell | Closed


def pack(value: Any) -> bytes:
    """Tensors keep their strides and their device's name. Every engine knows its own GPU as `cuda:0`."""
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def unpack(packed: bytes) -> Any:
    return pickle.loads(packed)
