"""Reads a finished advert back, and measures it against its storyboard."""

from itertools import accumulate, pairwise

import av
import numpy as np
from PIL import Image

from bench.advert.materials import CLICK_SECONDS_BEFORE_END, FPS, draw
from tests.support import clips

SHEET_COLUMNS = 8


def frames_by_shot(path, shots):
    frames = clips.decode(path.read_bytes())
    ends = list(accumulate(round(shot.seconds * FPS) for shot in shots))
    assert len(frames) == ends[-1], f"It has {len(frames)} frames of {ends[-1]}."
    return [frames[start:stop] for start, stop in pairwise([0, *ends])]


def _levels_apart(frame, other):
    return np.abs(frame.astype(int) - other).mean()


def key_frame_errors(film, shots):
    """For each key frame, how far the film's frame is from it, and how far the frames on each side are."""
    errors = []
    for number, shot in enumerate(shots):
        if shot.key_frame:
            key = np.asarray(draw(shot.colour, shot.shape, shot.key_frame, side=film[0].shape[1]))
            neighbours = [film[number - 1][-1], film[number][1]]
            errors.append((_levels_apart(film[number][0], key), min(_levels_apart(near, key) for near in neighbours)))
    return errors


def blending_at_cuts(film):
    """How far the frames just before a cut stray from the last one that was drawn, at most."""
    drawn_frame = -4
    return max(_levels_apart(shot[-1], shot[drawn_frame]) for shot in film[:-1])


def click_error_seconds(path, shots):
    """How late the music's last click is heard."""
    with av.open(path) as container:
        blocks = list(container.decode(audio=0))
    samples = np.concatenate([block.to_ndarray()[0] for block in blocks])
    heard = blocks[0].time + samples.argmax() / blocks[0].sample_rate
    return heard - (sum(shot.seconds for shot in shots) - CLICK_SECONDS_BEFORE_END)


def write_contact_sheet(path, film):
    """A row for each shot: its first three frames, others at even steps, and its last."""
    rows = []
    for frames in film:
        later = np.linspace(0, len(frames) - 1, SHEET_COLUMNS - 2)[1:].astype(int)
        rows.append(np.hstack([np.pad(frames[index], [(1, 1), (1, 1), (0, 0)]) for index in [0, 1, 2, *later]]))
    Image.fromarray(np.vstack(rows)).save(path)
