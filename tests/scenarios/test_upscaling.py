"""An uploaded upscaler enlarges another job's video on a whole farm."""

import numpy as np
import torch

from farm_worker.runners.upscaler.network import read_network
from tests.support import clips
from tests.support.upscalers import TRAINED


def test_each_frame_of_a_job_s_video_is_upscaled(farm):
    farm.client.upload_model("enlarger", TRAINED)
    source = farm.client.generate("red circle", num_frames=2, num_inference_steps=2, format="frames")
    upscaled = clips.frames_of(farm.client.generate(model="enlarger", inputs={"video": source}, format="frames"))
    farm.client.remove_model("enlarger")
    network = read_network(TRAINED)
    frames = torch.from_numpy(clips.frames_of(source)).permute(0, 3, 1, 2) / 255
    wanted = torch.cat([network(frame[None]) for frame in frames]).permute(0, 2, 3, 1).numpy()
    assert upscaled.shape == (2, 512, 512, 3)
    assert np.abs(upscaled - 255 * wanted).max() < 0.51
