"""Videos of several windows go through `smooth` and through pipelines that redraw them, with their sound."""

import io
import zipfile

import av
import diffusers
import httpx2
import numpy as np
import pytest
from PIL import Image

from farm.spec.plan import make_plan
from farm.spec.request import JobRequest
from farm_worker.media import sound
from farm_worker.media.pictures import encode_picture
from tests.support import clips, tiny
from tests.support.harness import until

RATE = 48_000


def video_of(frames, fps, click_at=None):
    """A lossless file. Its sound, if it has any, starts late and is silent but for one click."""
    content = io.BytesIO()
    with av.open(content, "w", "matroska") as output:
        stream = output.add_stream("ffv1", fps, width=frames.shape[2], height=frames.shape[1], pix_fmt="bgr0")
        track = click_at and output.add_stream("pcm_s16le", RATE, layout="mono")
        for pixels in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        output.mux(stream.encode())
        if track:
            late = RATE // 4
            samples = np.zeros((1, round(click_at * RATE) - late + 100), np.float32)
            samples[0, -100] = 0.9
            output.mux([*track.encode(sound.frame_of(samples, RATE, late)), *track.encode()])
    return content.getvalue()


def click_of(job):
    """When it is heard, and how long the sound lasts."""
    with zipfile.ZipFile(io.BytesIO(httpx2.get(job.outputs[0].url).content)) as archive:
        (samples,) = sound.decode(archive.open("sound.wav"), RATE, 10**7)
    return samples.argmax() / RATE, len(samples) / RATE


def test_smooth_comes_nearer_to_held_out_frames_than_repeating_does_and_keeps_the_sound(farm):
    drawn = farm.client.generate("a red circle moving left", seed=1, format="frames")
    truth = clips.frames_of(drawn)
    there_and_back = np.concatenate([truth, truth[-2::-1]])
    kept = there_and_back[::2]
    source = video_of(kept, fps=2, click_at=7)
    job = farm.client.generate(model="smooth", inputs={"video": source}, format="frames")

    frames = clips.frames_of(job)
    (output,) = job.outputs
    assert (output.fps, output.num_frames, job.segments) == (4, 2 * len(kept), 3)
    assert np.array_equal(frames[::2], kept)
    held_out = there_and_back[1::2].astype(int)
    assert np.abs(frames[1:-1:2] - held_out).mean() < 0.7 * np.abs(kept[:-1] - held_out).mean()
    assert click_of(job) == pytest.approx((7, 8.5), abs=0.002)

    # A zip of frames states its rate, so the next job needs no lossy file.
    again = farm.client.generate(model="smooth", inputs={"video": job}, fps=12, seconds=1, width=64)
    (output,) = again.outputs
    assert (output.width, output.height, output.num_frames, output.content_type) == (64, 64, 12, "video/mp4")
    assert again.request["params"] == {"source_fps": 4}

    too_long = farm.client.wait(farm.client.submit(model="smooth", inputs={"video": job}, seconds=9))
    assert "It lasts 8.5 seconds" in too_long.error.message


NOISE = np.random.default_rng(0).integers(0, 256, (15, 32, 32, 3), np.uint8)
JOB = {"prompt": "a red circle", "width": 32, "height": 32, "num_inference_steps": 2}
EXACTLY = {"seed": 0, "quality": "exact", "format": "frames"}


def pictures(frames):
    return [Image.fromarray(frame) for frame in frames]


def wan_video_to_video():
    return diffusers.WanVideoToVideoPipeline(**tiny.wan_parts(), transformer=tiny.wan().transformer)


def test_a_pipeline_redraws_a_whole_video_and_fades_from_window_to_window(farm, tmp_path):
    folder = tiny.saved(wan_video_to_video, tmp_path)
    farm.add_model("redraws", folder, window=9, fps=10)
    source = video_of(NOISE, fps=10, click_at=1.25)
    job = farm.client.generate(**JOB, **EXACTLY, model="redraws", inputs={"video": source})

    frames = clips.frames_of(job).astype(int)
    assert len(frames) == 15
    assert click_of(job) == pytest.approx((1.25, 1.5), abs=0.002)
    plan = make_plan(JobRequest(**job.request), farm.client.model("redraws").card)
    first = clips.plain(folder, plan.seed_of(0), **JOB, video=pictures(NOISE[:9]))
    second = clips.plain(folder, plan.seed_of(1), **JOB, video=pictures(NOISE[[*range(7, 15), 14]]))
    assert np.array_equal(frames[:7], first[:7])
    assert np.abs(frames[7] - (first[7] * (2 / 3) + second[0] * (1 / 3))).max() <= 1
    assert np.array_equal(frames[9:], second[2:8])


def test_vace_repaints_a_whole_video_and_goes_on_from_its_own_frames(farm, tmp_path):
    folder = tiny.saved(tiny.vace, tmp_path)
    farm.add_model("repaints", folder, window=9, fps=10, continuation={"style": "masked_video", "history": 1})
    mask = Image.linear_gradient("L").resize((32, 32)).point(lambda value: 255 * (value > 127))
    inputs = {"video": video_of(NOISE, fps=10), "mask": encode_picture(mask, "png")}
    job = farm.client.generate(**JOB, **EXACTLY, model="repaints", inputs=inputs)

    frames = clips.frames_of(job)
    assert len(frames) == 15
    call = JOB | {"num_frames": 9}
    assert np.array_equal(frames[:9], clips.plain(folder, 0, **call, video=pictures(NOISE[:9]), mask=[mask] * 9))
    plan = make_plan(JobRequest(**job.request), farm.client.model("repaints").card)
    video = pictures([frames[8], *NOISE[[*range(9, 15), 14, 14]]])
    second = clips.plain(folder, plan.seed_of(1), **call, video=video, mask=[Image.new("L", (32, 32))] + [mask] * 8)
    # The seam's error is taken out of the window's levels, so only its pattern is the same.
    assert np.corrcoef(frames[9:, ..., 0].ravel(), second[1:7, ..., 0].ravel())[0, 1] > 0.99


def stream_keys(farm, job):
    rows = farm.sql("SELECT key FROM artifacts WHERE job_id = %(id)s AND role IN ('stream', 'unlisted')", id=job.id)
    return {row["key"] for row in rows}


def test_a_retry_renders_only_the_windows_that_were_not_stored(farm):
    source = video_of(np.tile(NOISE, (4, 1, 1, 1)), fps=1, click_at=50)
    request = {"model": "smooth", "inputs": {"video": source}, "format": "frames"}
    job = farm.client.submit(**request)
    until(lambda: farm.client.get(job).segments >= 2, every=0.01)
    assert farm.client.cancel(job).status == "canceled"
    kept = stream_keys(farm, job)
    done = farm.client.wait(farm.client.retry(job))
    assert kept < stream_keys(farm, done)
    assert done.outputs[0].sha256 == farm.client.generate(**request).outputs[0].sha256
    assert click_of(done) == pytest.approx((50, 60), abs=0.002)
