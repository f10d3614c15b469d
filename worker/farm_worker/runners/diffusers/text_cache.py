"""Remembers what text encoders returned.

Most jobs share a negative prompt, and a scene's windows its prompt.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from farm_worker.calls.call import PLAIN

MOST_BYTES = 2**28


class _Encoded(NamedTuple):
    output: Any
    size: int


class TextEncoderCache:
    def __init__(self, components: dict[str, Any]) -> None:
        self.loras: Hashable = ()
        """Those that are in the model now. They may act in a text encoder too."""
        self._known: OrderedDict[Hashable, _Encoded] = OrderedDict()
        self._bytes = 0
        for name, component in components.items():
            if name.startswith("text_encoder"):
                vars(component)["_call_impl"] = partial(self._encode, name, component._call_impl)

    def clear(self) -> None:
        self._known.clear()
        self._bytes = 0

    def _encode(self, name: str, encode: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        if not all(map(_is_text, leaves)):
            return encode(*args, **kwargs)
        key = (name, self.loras, pytree.treespec_pprint(structure), *map(_key_of, leaves))
        if key in self._known:
            self._known.move_to_end(key)
            output = self._known[key].output
        else:
            output = encode(*args, **kwargs)
            tensors = [leaf for leaf in pytree.tree_leaves(output) if leaf is not None]
            if not all(isinstance(leaf, torch.Tensor) for leaf in tensors):
                return output
            self._remember(key, _Encoded(output, sum(tensor.nbytes for tensor in tensors)))
        # Pipelines change it in place.
        return pytree.tree_map_only(torch.Tensor, torch.clone, output)

    def _remember(self, key: Hashable, encoded: _Encoded) -> None:
        self._known[key] = encoded
        self._bytes += encoded.size
        while self._bytes > MOST_BYTES:
            _, oldest = self._known.popitem(last=False)
            self._bytes -= oldest.size


def _is_text(leaf: Any) -> bool:
    """Whether it is token ids, a mask or a plain setting."""
    return isinstance(leaf, PLAIN) or (isinstance(leaf, torch.Tensor) and not leaf.is_floating_point())


def _key_of(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.dtype, leaf.cpu().numpy().tobytes()
    return leaf  # type: ignore[no-any-return]
