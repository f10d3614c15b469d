"""Chooses the runner for a model, and loads it."""

from collections.abc import Callable

import torch

from farm.spec.card import Options
from farm.spec.model_config import ModelConfig
from farm_worker.protocol import Snapshot
from farm_worker.runners import installed
from farm_worker.runners.diffusers.runner import DiffusersRunner
from farm_worker.runners.runner import Runner
from farm_worker.runners.sources.selection import folder_selection


def load_runner(config: ModelConfig, snapshot: Snapshot, device: torch.device, note: Callable[[str], None]) -> Runner:
    options = config.options
    default_dtype = torch.get_default_dtype()
    try:
        if options.runner:
            return _load_named(options.runner, snapshot, options, device, note)
        if snapshot.file and not snapshot.index:  # fetching found it to be no pipeline's
            return _load_named("upscaler", snapshot, options, device, note)
        return DiffusersRunner(snapshot, options, device, note)
    except Exception:
        # Files may have gone since they were fetched. A library's error for that can look like a wrong model.
        if snapshot.file is None:
            folder_selection(options).check(snapshot.parts)
        raise
    finally:
        torch.set_default_dtype(default_dtype)  # a library that fails while it builds a model leaves this changed


def _load_named(
    name: str, snapshot: Snapshot, options: Options, device: torch.device, note: Callable[[str], None]
) -> Runner:
    entry = installed.find_runner(name)
    runner: Runner = installed.load(entry, Runner)(snapshot, options, device, note)
    runner.library_versions = [*runner.library_versions, *installed.versions(entry)]
    return runner
