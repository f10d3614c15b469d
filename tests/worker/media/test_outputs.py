"""An output holds what its facts say, or the window that is at fault is named."""

import numpy as np
import pytest
import safetensors.numpy

from farm.spec.errors import LeaseLost, RenderFailed
from tests.support import clips, media

VIDEO_FORMATS = ["mp4", "mov", "frames"]


def raises_for_window(window):
    return pytest.raises(RenderFailed, check=lambda error: error.window == window)


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize("file_format", VIDEO_FORMATS)
def test_a_video_has_the_frames_that_its_facts_claim(tmp_path, file_format):
    job = media.encode_all(media.encoder(tmp_path, file_format))
    path, facts, _ = job.assemble(0)
    assert job.plan.total_windows == 3
    assert len(clips.decode(path.read_bytes())) == facts.num_frames == job.request.num_frames


@pytest.mark.parametrize("file_format", [*VIDEO_FORMATS, "wav", "png", "jpeg", "webp"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.99, None], ids=["empty", "half", "nearly whole", "missing"])
def test_a_piece_that_is_cut_short_is_named(tmp_path, file_format, kept):
    job = media.encode_all(media.encoder(tmp_path, file_format))
    window = job.plan.total_windows // 2
    piece = job.piece(window)
    if kept is None:
        piece.unlink()
    else:
        cut(piece, int(kept * piece.stat().st_size))
    with raises_for_window(window):
        job.assemble(0)


def test_a_segment_that_is_cut_between_any_two_packets_is_named(tmp_path):
    job = media.encoder(tmp_path, "mp4")
    media.render(job, 2)
    job.workspace.sound(2).unlink()
    job.encode(2)
    job.verify(2)
    for size in reversed(range(0, job.piece(2).stat().st_size, 188)):
        cut(job.piece(2), size)
        with raises_for_window(2):
            job.verify(2)


@pytest.mark.parametrize("file_format", VIDEO_FORMATS)
def test_a_whole_piece_of_another_length_is_named(tmp_path, file_format):
    job = media.encode_all(media.encoder(tmp_path, file_format))
    job.piece(1).write_bytes(job.piece(2).read_bytes())
    with raises_for_window(1):
        job.assemble(0)


SOUND_DAMAGE = {
    "missing": lambda path: path.unlink(),
    "cut": lambda path: cut(path, 1000),
    "short": lambda path: np.savez(path, samples=np.zeros((1, 9), np.float32), rate=media.SAMPLE_RATE),
}


@pytest.mark.parametrize("damage", SOUND_DAMAGE)
@pytest.mark.parametrize("window", [0, 1])
def test_a_window_whose_sound_is_damaged_is_named(tmp_path, damage, window):
    job = media.encode_all(media.encoder(tmp_path, "mp4"))
    SOUND_DAMAGE[damage](job.workspace.sound(window))
    with raises_for_window(window):
        job.assemble(0)


def test_latents_that_are_cut_short_are_named(tmp_path):
    job = media.encoder(tmp_path, "latents")
    safetensors.numpy.save_file({"latents": np.ones(99, np.float32)}, job.workspace.latents(0))
    job.encode(0)
    job.verify(0)
    cut(job.piece(0), -1)
    with raises_for_window(0):
        job.verify(0)


def cancel_at_call(number):
    calls = []

    def check():
        calls.append(None)
        if len(calls) >= number:
            raise LeaseLost("The job was canceled.")

    return check


@pytest.mark.parametrize("file_format", VIDEO_FORMATS)
def test_encoding_and_assembling_stop_in_mid_window_at_a_cancel(tmp_path, file_format):
    job = media.encode_all(media.encoder(tmp_path, file_format))
    with pytest.raises(LeaseLost):
        media.encoder(tmp_path, file_format, check=cancel_at_call(9)).assemble(0)
    media.render(job, 0)
    with pytest.raises(LeaseLost):
        media.encoder(tmp_path, file_format, check=cancel_at_call(9)).encode(0)
