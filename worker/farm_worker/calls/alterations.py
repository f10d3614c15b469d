"""Tells whether a denoiser is still as it was loaded. If it isn't, a call says too little to be computed elsewhere.

A pipeline may alter its denoiser between two calls, as a guider does that hooks some layers for one of them.
"""

from collections.abc import Mapping
from typing import Any

from torch.nn import Module

SCALARS = (bool, int, float, str)


class Alterations:
    """Watches each layer's hooks, its attention processor, and the settings that it had when this was made.

    Anything else, such as a table that a layer fills at its first call, is not an alteration. The GPU waits while
    this looks at a thousand layers, so what to look at is listed beforehand.
    """

    def __init__(self, denoiser: Module) -> None:
        layers = list(denoiser.modules())
        self._attributes = [vars(layer) for layer in layers]
        self._hooks = [hooks for layer in layers for hooks in (layer._forward_hooks, layer._forward_pre_hooks)]
        self._attentions = [layer for layer in layers if hasattr(layer, "processor")]
        self._settings = [(own, name) for own in self._attributes for name in own if _is_setting(own[name])]
        self._as_loaded = self._state()

    def exist(self) -> bool:
        return self._state() != self._as_loaded

    def _state(self) -> tuple[Any, ...]:
        values = [own.get(name) for own, name in self._settings]
        return (
            list(map(len, self._hooks)),
            [place for place, own in enumerate(self._attributes) if "forward" in own and _is_wrapped(own["forward"])],
            sum(len(own["_diffusers_hook"].hooks) for own in self._attributes if "_diffusers_hook" in own),
            [type(layer.processor) for layer in self._attentions],
            [value if isinstance(value, SCALARS) else _frozen(value) for value in values],
        )


def _is_wrapped(forward: Any) -> bool:
    """A hook of diffusers' that has been removed leaves the layer's own method behind."""
    owner = getattr(forward, "__self__", None)
    return owner is None or getattr(forward, "__func__", None) is not getattr(type(owner), "forward", None)


def _is_setting(value: Any) -> bool:
    """A scalar, or a list or mapping that holds one: a model's config, or an adapter's scales."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        return any(isinstance(item, SCALARS) for item in value)
    return isinstance(value, SCALARS)


def _frozen(value: Any) -> Any:
    """A copy to compare. Of anything but scalars and their collections, only the type is kept."""
    if isinstance(value, SCALARS):
        return value
    if isinstance(value, Mapping):
        return {key: _frozen(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_frozen(item) for item in value]
    return type(value)
