"""Tells whether a denoiser is still as it was loaded. If it isn't, a call says too little to be computed elsewhere.

A pipeline may alter its denoiser between two calls, as a guider does that hooks some layers for one of them.
"""

from collections.abc import Mapping
from typing import Any

from torch.nn import Module

SCALARS = (bool, int, float, str)


class Alterations:
    """Watches each layer's hooks, its attention processor, and the settings that it had when this was made.

    Anything else, such as a table that a layer fills at its first call, is not an alteration.
    """

    def __init__(self, denoiser: Module) -> None:
        self._layers = [(layer, _names_of_settings(layer)) for layer in denoiser.modules()]
        self._as_loaded = self._state()

    def exist(self) -> bool:
        return self._state() != self._as_loaded

    def _state(self) -> list[Any]:
        return [_state_of(layer, names) for layer, names in self._layers]


def _state_of(layer: Module, names: list[str]) -> tuple[Any, ...]:
    own = vars(layer)
    registry = own.get("_diffusers_hook")
    forward = own.get("forward")  # a hook of diffusers' that is removed leaves the original here
    return (
        len(own["_forward_hooks"]),
        len(own["_forward_pre_hooks"]),
        len(registry.hooks) if registry else 0,
        getattr(forward, "__func__", None) if forward else type(layer).forward,
        type(own.get("processor") or own["_modules"].get("processor")),
        [_frozen(own.get(name)) for name in names],
    )


def _names_of_settings(layer: Module) -> list[str]:
    return [name for name, value in vars(layer).items() if _is_setting(value)]


def _is_setting(value: Any) -> bool:
    """A scalar, or a collection that starts with one: a model's config, or an adapter's scales."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return bool(value) and _is_setting(value[0])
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
