"""Remembers what text encoders returned. Most jobs share a negative prompt, and every window of a scene its prompt."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from farm_worker.calls.seam import PLAIN

MOST_BYTES = 2**28


def _key(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.dtype, leaf.cpu().numpy().tobytes()) if isinstance(leaf, torch.Tensor) else leaf


def _is_text(leaf: Any) -> bool:
    return isinstance(leaf, PLAIN) or (isinstance(leaf, torch.Tensor) and not leaf.is_floating_point())


class PromptCache:
    def __init__(self, parts: dict[str, Any]) -> None:
        self.loras: Hashable = ()
        """They may act in a text encoder too."""
        self._known: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._bytes = 0
        for name, part in parts.items():
            if name.startswith("text_encoder"):
                vars(part)["_call_impl"] = partial(self._encode, name, part._call_impl)

    def clear(self) -> None:
        self._known.clear()
        self._bytes = 0

    def _encode(self, name: str, encode: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        if not all(map(_is_text, leaves)):
            return encode(*args, **kwargs)
        key = name, self.loras, pytree.treespec_pprint(structure), *map(_key, leaves)
        if key not in self._known:
            output = encode(*args, **kwargs)
            tensors = [leaf for leaf in pytree.tree_leaves(output) if leaf is not None]
            if not all(isinstance(leaf, torch.Tensor) for leaf in tensors):
                return output
            self._known[key] = output, sum(tensor.nbytes for tensor in tensors)
            self._bytes += self._known[key][1]
        self._known.move_to_end(key)
        output = self._known[key][0]
        while self._bytes > MOST_BYTES:
            self._bytes -= self._known.popitem(last=False)[1][1]
        return pytree.tree_map_only(torch.Tensor, torch.clone, output)  # pipelines change it in place
