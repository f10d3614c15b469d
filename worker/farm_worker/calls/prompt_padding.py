"""Pads calls' prompts to one length, for denoisers that take a mask of their prompt's tokens.

The mask goes by the name that Qwen-Image gave it. Every denoiser of diffusers that takes that name
numbers its picture's tokens without regard to the prompt's length, so padding changes nothing.
"""

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from farm_worker.calls.call import Call

PROMPT = "encoder_hidden_states"
MASK = "encoder_hidden_states_mask"
LENGTH_STEP = 32
"""Lengths are rounded up to this, since each costs a CUDA graph."""


def is_needed(calls: Sequence[Call]) -> bool:
    """Whether the calls' prompts differ in a way that padding would mend."""
    if not all(map(_can_pad, calls)):
        return False
    return len({(_length(call), call.kwargs[MASK] is None) for call in calls}) > 1


def without_tokens(call: Call) -> Call:
    """The call with an empty prompt and no mask, to compare with others."""
    return call.with_arguments(**{PROMPT: call.kwargs[PROMPT][:, :0], MASK: None})


def padded(calls: Sequence[Call]) -> list[Call]:
    length = LENGTH_STEP * math.ceil(max(map(_length, calls)) / LENGTH_STEP)
    return [_padded_to(call, length) for call in calls]


def _padded_to(call: Call, length: int) -> Call:
    prompt = call.kwargs[PROMPT]
    mask = call.kwargs[MASK]
    if mask is None:
        mask = prompt.new_ones(prompt.shape[:2], dtype=torch.bool)
    missing = length - _length(call)
    prompt = functional.pad(prompt, (0, 0, 0, missing))
    mask = functional.pad(mask.bool(), (0, missing))
    return call.with_arguments(**{PROMPT: prompt, MASK: mask})


def _can_pad(call: Call) -> bool:
    """The prompt is rows by tokens by channels, and its mask is None or rows by tokens."""
    if MASK not in call.kwargs:
        return False
    prompt = call.kwargs.get(PROMPT)
    mask = call.kwargs[MASK]
    if not isinstance(prompt, torch.Tensor) or prompt.ndim != 3 or len(prompt) != call.rows:
        return False
    return mask is None or (isinstance(mask, torch.Tensor) and mask.shape == prompt.shape[:2])


def _length(call: Call) -> int:
    return int(call.kwargs[PROMPT].shape[1])
