"""Probe the demo model and write the card that ships with it.

Run this after changing the model or its farm.json.
"""

import torch

from farm.models import presets
from farm.spec.card import Options
from farm.spec.model_config import ModelConfig
from farm_worker.engine.model_cache import ModelCache
from farm_worker.protocol import Configure
from farm_worker.runners.sources.fetch import fetch

config = ModelConfig(
    name=presets.DEMO,
    version=1,
    source=presets.DEMO_SOURCE,
    options=Options(),
    card=None,
)
settings = Configure(device="cpu", gpu=0, compile="off", max_batch=16, journal_seconds=5)
loaded = ModelCache(settings, torch.device("cpu"), print).load(config, fetch(config, None, print))
presets.DEMO_CARD.write_text(loaded.card.model_dump_json(indent=2) + "\n")
