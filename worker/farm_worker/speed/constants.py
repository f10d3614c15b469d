"""Finds the tensors that a piece of work reads without making them: weights, and tables in a model's caches."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


def constants_of(work: Callable[[], Any]) -> list[UntypedStorage]:
    """Run the work uncompiled, and return the memory that it read but didn't allocate."""
    with torch.compiler.set_stance("force_eager"), _Watcher() as watcher:
        work()
    return list(watcher.constants.values())


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.constants: dict[int, UntypedStorage] = {}
        self._made: set[int] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for storage in _storages_of((args, kwargs)):
            if storage.data_ptr() not in self._made:
                self.constants[storage.data_ptr()] = storage
        output = function(*args, **kwargs or {})
        self._made.update(storage.data_ptr() for storage in _storages_of(output))
        return output


def _storages_of(values: Any) -> Iterator[UntypedStorage]:
    return (leaf.untyped_storage() for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor))
