"""Probe the demo model and write the card that ships with it. Run this after changing the model or its farm.json."""

import torch

from farm.models import presets
from farm.spec.card import Options
from farm.spec.model_config import ModelConfig
from farm_worker.engine.model_cache import Shelf
from farm_worker.protocol import Configure

entry = ModelConfig(name=presets.DEMO, version=1, source=presets.DEMO_SOURCE, options=Options(), card=None)
loaded = Shelf(Configure("cpu", 0, "off", 16, 5), torch.device("cpu"), print).load(entry, None)
presets.DEMO_CARD.write_text(loaded.card.model_dump_json(indent=2) + "\n")
