"""A model's row in the registry."""

from farm.spec.card import Card, Options
from farm.spec.values import Value

UPLOADED = "upload:"
"""Begins the source of a model that is in the bucket. The hash of its bundle follows."""


class ModelConfig(Value):
    name: str
    version: int
    """Goes up whenever an admin changes the source or the options, so that workers load it afresh."""
    source: str
    options: Options
    card: Card | None
