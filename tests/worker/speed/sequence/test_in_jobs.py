"""The calls that real pipelines make can be split, and a job's LoRA reaches a rank that has never heard of the job."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import split_calls, tiny
from tests.support.engine_harness import EngineHarness, lora
from tests.support.families import FAMILIES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["wan-two-experts", "ltx", "qwen-image"])
def test_a_job_whose_calls_are_all_split_gives_the_same_frames(harness_of, tmp_path, monkeypatch, name):
    family = FAMILIES[name]
    owner, folder = harness_of(family.build)
    helper = EngineHarness(folder, tmp_path / "helper").model.executor
    style = tiny.lora_file(tmp_path / "style.safetensors", {"transformer": owner.pipeline.transformer})
    job = family.request | {"prompt": "a red circle moving left", "num_inference_steps": 4, "quality": "lossless"}
    expert = "high" if name == "wan-two-experts" else None
    job |= {"loras": (lora(style, expert=expert),)}
    wanted = owner.render(**job)

    executor = owner.model.executor
    groups = split_calls.form(tmp_path / "group", 2)
    checked = []

    def launch_on_both(call, *, replayable):
        split = executor.plan_split(call, 2)
        checked.append(split.is_checked)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(helper.launch_split, call, split, groups[1])
            return executor.launch_split(call, split, groups[0])

    monkeypatch.setattr(executor, "launch", launch_on_both)
    assert np.abs(owner.render(**job).astype(int) - wanted).max() <= 1
    assert checked[0]
    assert not checked[-1]
    for group in groups:
        group.close()
