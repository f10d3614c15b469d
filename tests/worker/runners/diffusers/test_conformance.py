"""Every kind of pipeline gets the same from the engine: exact results, stacking, a clean cancel, and resuming."""

import diffusers
import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline, ModularPipeline
from PIL import Image

from farm_worker.calls.job_thread import Stopped
from tests.support import clips
from tests.support.families import FAMILIES, values_of

pytestmark = pytest.mark.slow

NEVER_STACKED = {
    "flux.2-kv-cache": "each job has its own cache",
}
RESTARTING = {"flux.2-kv-cache"}


def plain(pipeline, inputs, seed, params=None, seconds=None, **call):
    """What diffusers itself gives, in steps of 1/255 of the range."""
    call |= {name: Image.fromarray(pixels[0]) for name, pixels in inputs.items()} | (params or {})
    torch.manual_seed(seed)
    call["generator"] = torch.Generator().manual_seed(seed)
    if seconds:
        return pipeline(**call, audio_end_in_s=seconds).audios[0].numpy() * 255
    result = pipeline(**call, output_type="pil")
    result = result.values if isinstance(pipeline, ModularPipeline) else result
    return np.stack(result["images"] if "images" in result else (result.get("frames") or result["videos"])[0])


def stock_pipeline(folder, sibling):
    if (folder / "modular_model_index.json").exists():
        pipeline = ModularPipeline.from_pretrained(str(folder))
        pipeline.load_components()
        return pipeline
    return (getattr(diffusers, sibling) if sibling else DiffusionPipeline).from_pretrained(folder)


@pytest.mark.parametrize("case", FAMILIES)
def test_a_pipeline_conforms(harness_of, every_call_is_short, case):
    build, request, inputs, sibling = FAMILIES[case]
    harness, folder = harness_of(build)
    colours = list(clips.COLOURS)[:3]
    jobs = [
        {"prompt": f"a {c} circle", "num_inference_steps": 4 + i, "seed": i, **request} for i, c in enumerate(colours)
    ]
    pipeline = stock_pipeline(folder, sibling)
    wanted = [plain(pipeline, inputs, **job) for job in jobs]
    if harness.card.sound:
        wanted = [samples.clip(-255, 255) for samples in wanted]
    tolerance = 255 / 2**15 if harness.card.sound else 0  # a WAV has 16 bits
    assert np.abs(wanted[0].astype(float) - wanted[1]).max() > 2, "the jobs should differ"

    cancelled = harness.start(**jobs[2] | {"num_inference_steps": 20}, inputs=inputs)
    stacked = [harness.start(**job, inputs=inputs) for job in jobs]
    harness.run_until(lambda: cancelled.task.computed == 2)
    assert isinstance(cancelled.stop(), Stopped)
    assert cancelled.task.computed == 2
    exact = [harness.start(**job, inputs=inputs, quality="exact") for job in jobs]

    for alone, together, expected in zip(exact, stacked, wanted, strict=True):
        assert np.abs(values_of(alone) - expected).max() <= tolerance
        assert np.abs(values_of(together) - expected).max() <= 1
        assert alone.task.max_batch == 1
        assert (together.task.max_batch > 1) == (case not in NEVER_STACKED)

    resumed = harness.start(exact[2].chunks()[:-2], **jobs[2], inputs=inputs, quality="exact")
    assert np.abs(values_of(resumed) - wanted[2]).max() <= tolerance
    assert harness.card.abilities.resumes == (case not in RESTARTING)
    assert resumed.task.computed == (exact[2].task.computed if case in RESTARTING else 2)
