"""Every seed that torch takes, through the whole farm."""

import numpy as np

from farm.models.presets import DEMO_FOLDER
from tests.support import clips
from tests.support.command import said

PROMPT = "a red circle moving left"
LARGEST = 2**64 - 1


def test_the_largest_seed_renders_as_in_torch_and_the_next_output_has_seed_zero(farm):
    call = clips.DEMO_CALL | {"prompt": PROMPT, "num_inference_steps": 2}
    job = farm.client.generate(**call, model="demo", seed=LARGEST, n=2, quality="exact", format="frames")
    assert job.request["seed"] == LARGEST
    assert np.array_equal(clips.frames_of(job, 0), clips.plain(DEMO_FOLDER, LARGEST, **call))
    assert np.array_equal(clips.frames_of(job, 1), clips.plain(DEMO_FOLDER, 0, **call))


def test_commands_and_shot_lists_keep_every_digit_of_a_seed(api_only, tmp_path):
    seed = 2**63 + 1
    assert said(api_only, "render", PROMPT, "--seed", seed, "--no-wait")["request"]["seed"] == seed
    shots = tmp_path / "shots.csv"
    shots.write_text(f"prompt,seed\n{PROMPT},{LARGEST}\n")
    [shot] = said(api_only, "submit", shots)
    assert api_only.client.get(shot["job"]).request["seed"] == LARGEST
