"""A load that fails says whether waiting can mend it, and leaves nothing behind."""

import shutil

import numpy as np
import pytest
import torch
from diffusers import WanTransformer3DModel

from farm.models import presets
from farm.spec.card import Options
from farm.spec.model_config import ModelConfig
from farm_worker.protocol import Load, Loaded, LoadFailed
from farm_worker.runners.sources.fetch import fetch

JOB = {"prompt": "a red circle moving left", "quality": "exact", "num_inference_steps": 2}


def load_command(folder, **options):
    config = ModelConfig(name="copy", version=1, source=str(folder), options=Options(**options), card=None)
    return Load(config, fetch(config, None, print))


def answer_to(harness, command):
    harness.engine.obey(command)
    return [report for report in harness.reports if isinstance(report, Loaded | LoadFailed)][-1]


@pytest.mark.slow
def test_files_that_go_missing_after_the_fetch_may_mend_and_then_render(demo, tmp_path):
    folder = shutil.copytree(presets.DEMO_FOLDER, tmp_path / "copy")
    command = load_command(folder)
    for name in ("text_encoder/config.json", "tokenizer/tokenizer.json"):
        (folder / name).unlink()
        assert answer_to(demo, command).lasting is False
        shutil.copy(presets.DEMO_FOLDER / name, folder / name)
    shutil.rmtree(folder)
    assert answer_to(demo, command).lasting is False

    shutil.copytree(presets.DEMO_FOLDER, folder)
    assert isinstance(answer_to(demo, command), Loaded)
    assert np.array_equal(demo.render(**JOB, model="copy"), demo.render(**JOB))


@pytest.mark.parametrize(
    "options",
    [
        {"pipeline": "WanPipelin"},
        {"defaults": {"nonsense": 1}},
        {"scheduler": {"name": "NoScheduler"}},
    ],
)
def test_wrong_options_never_mend(demo, options):
    assert answer_to(demo, load_command(presets.DEMO_FOLDER, **options)).lasting is True


def test_a_failed_load_leaves_torchs_default_dtype_as_it_was(demo, monkeypatch):
    def run_out_of_memory(*args, **kwargs):
        raise MemoryError

    monkeypatch.setattr(WanTransformer3DModel, "from_config", run_out_of_memory)
    try:
        assert answer_to(demo, load_command(presets.DEMO_FOLDER, dtype="bfloat16")).lasting is False
        assert torch.get_default_dtype() == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)
