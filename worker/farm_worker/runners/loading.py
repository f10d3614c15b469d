"""Chooses the runner for a model, and loads it."""

from collections.abc import Callable

import torch

from farm.spec.model_config import ModelConfig
from farm_worker.protocol import Snapshot
from farm_worker.runners.diffusers.runner import DiffusersRunner
from farm_worker.runners.runner import Runner
from farm_worker.runners.sources.selection import WholePipeline


def load_runner(
    config: ModelConfig,
    snapshot: Snapshot,
    device: torch.device,
    note: Callable[[str], None],
) -> Runner:
    default_dtype = torch.get_default_dtype()
    try:
        return DiffusersRunner(snapshot, config.options, device, note)
    except Exception:
        # Files may have gone since they were fetched. A library's error for that can look like a
        # wrong model.
        if snapshot.file is None:
            WholePipeline(config.options.variant, config.options.pipeline).check(snapshot.parts)
        raise
    finally:
        torch.set_default_dtype(
            default_dtype,
        )  # a library that fails while it builds a model leaves this changed
