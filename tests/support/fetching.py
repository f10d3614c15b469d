"""Fetches a model's files as a worker does."""

import pytest

from farm.models.presets import demo_card
from farm.spec.card import Options
from farm.spec.errors import FarmError
from farm.spec.model_config import ModelConfig
from farm_worker.runners.sources.fetch import fetch


def model_config(source, loaded_at=None, **options):
    """`loaded_at` is the revision on the model's card, if some worker has loaded it before."""
    card = demo_card().model_copy(update={"revision": loaded_at}) if loaded_at else None
    return ModelConfig(name="model", version=1, source=str(source), options=Options(**options), card=card)


def fetched(source, **settings):
    return fetch(model_config(source, **settings), None, lambda report: None)


def failure(source, **settings):
    with pytest.raises(FarmError) as raised:
        fetched(source, **settings)
    return raised.value
