"""Turns shares of tokens into shares of heads, and back. Heads are rows by tokens by heads by channels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from farm_worker.speed.sequence.group import Alone, Group
from farm_worker.speed.sequence.scope import is_shared
from farm_worker.speed.sequence.shares import even_shares
from farm_worker.speed.sequence.transports import Trade

WORD = torch.int64
"""A strided copy costs by the element, so 16-bit values are moved four at a time."""


def scatter_heads(group: Group | Alone, tensors: Sequence[Tensor], lengths: Sequence[list[int]]) -> list[Tensor]:
    """Give this rank all the tokens of its share of each tensor's heads."""
    trades = []
    scattered = []
    for tensor, by_rank in zip(tensors, lengths, strict=True):
        parts = tensor.transpose(0, 1).split(even_shares(tensor.shape[2], group.size), 2)
        own = parts[group.rank]
        if is_shared(by_rank):
            token_shape = own.shape[1:]
            own = tensor.new_empty(sum(by_rank), *token_shape)
            trades.append(_trade(_packed(parts), parts, own, own.split(by_rank)))
        scattered.append(own.transpose(0, 1))
    group.trade(trades)
    return scattered


def gather_heads(group: Group | Alone, own: Tensor, lengths: list[int], heads: int) -> Tensor:
    """Give this rank all the heads of the tokens that it had."""
    rows, _, _, channels = own.shape
    tokens = lengths[group.rank]
    by_token = own.transpose(0, 1).contiguous()
    parts = by_token.split(lengths) if is_shared(lengths) else [by_token] * group.size
    sent = by_token if is_shared(lengths) else _packed(parts)

    output = own.new_empty(rows, tokens, heads, channels)
    places = output.transpose(0, 1).split(even_shares(heads, group.size), 2)
    received = own.new_empty(output.numel())
    group.trade([_trade(sent, parts, received, places)])
    for place, arrived in zip(places, _parts_of(received, places), strict=True):
        _copy(arrived, place)
    return output


def gather_tokens(group: Group | Alone, share: Tensor, axis: int, lengths: list[int]) -> Tensor:
    """Give every rank all the tokens."""
    parts = [share.movedim(axis, 0)] * group.size
    whole = share.new_empty(sum(lengths), *parts[0].shape[1:])
    group.trade([_trade(_packed(parts), parts, whole, whole.split(lengths))])
    return whole.movedim(0, axis).contiguous()


def _trade(sent: Tensor, sent_parts: Sequence[Tensor], received: Tensor, received_parts: Sequence[Tensor]) -> Trade:
    return Trade(
        sent=sent.view(-1).view(torch.uint8),
        sent_sizes=[part.nbytes for part in sent_parts],
        received=received.view(-1).view(torch.uint8),
        received_sizes=[part.nbytes for part in received_parts],
    )


def _packed(parts: Sequence[Tensor]) -> Tensor:
    """The parts, one after another in flat memory."""
    packed = parts[0].new_empty(sum(part.numel() for part in parts))
    for part, place in zip(parts, _parts_of(packed, parts), strict=True):
        _copy(part, place)
    return packed


def _parts_of(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pieces = flat.split([part.numel() for part in like])
    return [piece.view(part.shape) for piece, part in zip(pieces, like, strict=True)]


def _copy(source: Tensor, target: Tensor) -> None:
    if _is_in_words(source) and _is_in_words(target):
        target.view(WORD).copy_(source.view(WORD))
    else:
        target.copy_(source)


def _is_in_words(tensor: Tensor) -> bool:
    in_a_word = WORD.itemsize // tensor.itemsize
    steps = (tensor.storage_offset(), tensor.shape[-1], *tensor.stride()[:-1])
    return tensor.stride(-1) == 1 and all(step % in_a_word == 0 for step in steps)
