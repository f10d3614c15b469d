"""Keeps the end of a long prompt from being dropped: CLIP reads it in chunks, and other encoders refuse it.

No family is named. The pipeline's own calls of its tokenizers show how much each of them reads.
"""

import math
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from transformers import BatchEncoding, PreTrainedTokenizerBase

from farm.spec.errors import InvalidRequest
from farm_worker.runners.diffusers.load import Pipeline, denoisers, modules

MOST_CHUNKS = 32
OPENING_LETTERS = 32
"""By this many, a text is known again after a pipeline has cleaned it."""
TIDIED_CATEGORIES = "PZC"
"""Unicode's punctuation, spaces and control characters."""
_reading: ContextVar["PromptReading | None"] = ContextVar("reading", default=None)


class _TokenizerCall(NamedTuple):
    tokenizer: Any
    letters: str
    """Of its text, which may be a prompt inside a template."""
    tokens: int
    most_tokens: float


class _Room(NamedTuple):
    """How many tokens of a prompt one encoder reads, beside its template and special tokens."""

    tokenizer: Any
    tokens: float


class PromptReader:
    """Making one puts its watch on a pipeline's tokenizers and text encoders."""

    def __init__(self, pipeline: Pipeline) -> None:
        parts = list(pipeline.components.values())
        parts += [getattr(part, "tokenizer", None) for part in parts]  # a processor has its own
        self._tokenizers = list(
            {id(part): part for part in parts if isinstance(part, PreTrainedTokenizerBase)}.values(),
        )
        for tokenizer in self._tokenizers:
            tokenizer.__class__ = _watched_class(type(tokenizer))

        encoders = [module for name, module in modules(pipeline).items() if name.startswith("text_encoder")]
        only_clip = all(type(encoder).__name__.startswith("CLIPText") for encoder in encoders)
        # A UNet only attends to the text, so its length is free.
        self._can_chunk = bool(encoders) and only_clip and denoisers(pipeline).keys() == {"unet"}
        if self._can_chunk:
            for encoder in encoders:
                vars(encoder)["_call_impl"] = partial(_encode_by_chunks, encoder._call_impl)

    @contextmanager
    def reading(self, arguments: Mapping[str, Any], sequence_length: int | None) -> Iterator["PromptReading"]:
        """Watch one call of the pipeline.

        `sequence_length` is its `max_sequence_length`, if it has one.
        """
        has_embeddings = any("embeds" in name for name in arguments)  # whose length the texts must match
        chunks = 1
        if self._can_chunk and not has_embeddings:
            chunks = self._count_chunks(list(texts_among(arguments).values()))
        reading = PromptReading(chunks, sequence_length)
        token = _reading.set(reading)
        try:
            yield reading
        finally:
            _reading.reset(token)

    def _count_chunks(self, texts: Sequence[str]) -> int:
        """How many every text gets.

        Repeating all of a text's chunks leaves attention to it as it is.
        """
        counts = [_chunks_needed(tokenizer, text) for tokenizer in self._tokenizers for text in texts]
        common = math.lcm(*counts)
        return common if common <= MOST_CHUNKS else min(max(counts), MOST_CHUNKS)


class PromptReading:
    """What the tokenizers were given in one call of a pipeline."""

    def __init__(self, chunks: int, sequence_length: int | None) -> None:
        self.chunks = chunks
        self._sequence_length = sequence_length or math.inf
        self._calls: list[_TokenizerCall] = []

    def tokenize(self, tokenizer: Any, text: str | Sequence[str], settings: dict[str, Any]) -> Any:
        texts = [text] if isinstance(text, str) else text
        truncates = settings.get("truncation") not in (None, False, "do_not_truncate")
        in_chunks = truncates and self.chunks > 1
        if in_chunks:
            most = self.chunks * _chunk_size(tokenizer) + tokenizer.num_special_tokens_to_add()
        else:
            most = (settings.get("max_length") or tokenizer.model_max_length) if truncates else math.inf
        for one in texts:
            tokens = _count_tokens(tokenizer, one, special=settings.get("add_special_tokens", True))
            self._calls.append(_TokenizerCall(tokenizer, _letters_of(one), tokens, most))
        if in_chunks:
            return _tokenize_in_chunks(tokenizer, texts, self.chunks)
        return tokenizer.unwatched(text, **settings)

    def require_read_whole(self, field: str, text: str, like: str | None = None) -> None:
        """Refuse a text that is too long for every encoder that reads it.

        One that the pipeline has yet to see is judged `like` one that it has.
        """
        rooms = self._rooms_for(like or text) if text else []
        counts = [_count_tokens(room.tokenizer, text, special=False) for room in rooms]
        if not rooms or any(count <= room.tokens for count, room in zip(counts, rooms, strict=True)):
            return
        limit, count = max((room.tokens, count) for room, count in zip(rooms, counts, strict=True))
        raise InvalidRequest(f"{field}: It has {count} tokens, and this model reads {limit}. Shorten it.")

    def _rooms_for(self, text: str) -> list[_Room]:
        letters = _letters_of(text)
        calls = [call for call in self._calls if letters in call.letters]
        calls = calls or [call for call in self._calls if letters[:OPENING_LETTERS] in call.letters]
        # Some pipelines cut the embeddings to that length. With several encoders, nothing says whose.
        has_one_encoder = len({id(call.tokenizer) for call in self._calls}) == 1
        ceiling = self._sequence_length if has_one_encoder else math.inf
        rooms = []
        for tokenizer in {id(call.tokenizer): call.tokenizer for call in calls}.values():
            own = [call for call in calls if call.tokenizer is tokenizer]
            # A pipeline may also tokenize a text whole, only to warn that it cut it.
            truncating = [call for call in own if call.most_tokens < math.inf]
            closest = min(truncating or own, key=lambda call: call.tokens - call.most_tokens)
            added = closest.tokens - _count_tokens(tokenizer, text, special=False)
            rooms.append(_Room(tokenizer, min(closest.most_tokens - added, ceiling)))
        return rooms


def texts_among(arguments: Mapping[str, Any]) -> dict[str, str]:
    return {name: value for name, value in arguments.items() if "prompt" in name and isinstance(value, str)}


def _watched_class(stock: Any) -> Any:
    """A subclass of the same name, since Python looks for `__call__` on the class."""

    def watched(self: Any, text: Any = None, *args: Any, **settings: Any) -> Any:
        reading = _reading.get()
        is_text = isinstance(text, str) or (isinstance(text, list) and all(isinstance(one, str) for one in text))
        if reading is None or args or not is_text:
            return self.unwatched(text, *args, **settings)
        return reading.tokenize(self, text, settings)

    return type(stock.__name__, (stock,), {"__call__": watched, "unwatched": stock.__call__})


def _letters_of(text: str) -> str:
    """What is left of a text however a pipeline tidies it."""
    plain = unicodedata.normalize("NFKC", text).casefold()
    return "".join(letter for letter in plain if unicodedata.category(letter)[0] not in TIDIED_CATEGORIES)


def _count_tokens(tokenizer: Any, text: str, *, special: bool) -> int:
    return len(tokenizer.unwatched(text, add_special_tokens=special, verbose=False).input_ids)


def _chunk_size(tokenizer: Any) -> int:
    return int(tokenizer.model_max_length - tokenizer.num_special_tokens_to_add())


def _chunks_needed(tokenizer: Any, text: str) -> int:
    return max(1, math.ceil(_count_tokens(tokenizer, text, special=False) / _chunk_size(tokenizer)))


def _tokenize_in_chunks(tokenizer: Any, texts: Sequence[str], chunks: int) -> Any:
    """A row for each text: that many chunks end to end, each with its own start, end and padding."""
    settings = {"padding": "max_length", "truncation": True, "return_overflowing_tokens": True}
    empty = tokenizer.unwatched("", **settings)
    rows: dict[str, list[torch.Tensor]] = {"input_ids": [], "attention_mask": []}
    for text in texts:
        own = tokenizer.unwatched(text, **settings)
        for name, found in rows.items():
            repeats, spare = divmod(chunks, len(own[name]))
            filled = own[name] * repeats if not spare else (own[name] + empty[name] * chunks)[:chunks]
            found.append(torch.tensor(filled).flatten())
    return BatchEncoding({name: torch.stack(found) for name, found in rows.items()})


def _encode_by_chunks(encode: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Encode each chunk by itself, and join their tokens.

    The pooled output is the first chunk's.
    """
    reading = _reading.get()
    if reading is None or reading.chunks == 1:
        return encode(*args, **kwargs)
    chunks = reading.chunks

    def split(ids: torch.Tensor) -> torch.Tensor:
        return ids.reshape(len(ids) * chunks, -1)

    def join(output: torch.Tensor) -> torch.Tensor:
        by_text: torch.Tensor = output.unflatten(0, (-1, chunks))
        return by_text.flatten(1, 2) if output.ndim == 3 else by_text[:, 0]

    args, kwargs = pytree.tree_map_only(torch.Tensor, split, (args, kwargs))
    return pytree.tree_map_only(torch.Tensor, join, encode(*args, **kwargs))
