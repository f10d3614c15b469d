"""Colour holds steady across chained windows, unless a change is meant."""

import numpy as np
import pytest
import torch

from farm.spec.errors import InvalidRequest
from farm_worker.engine.render import colour
from farm_worker.engine.render.chain import Carry
from farm_worker.runners.runner import Output
from tests.support import tiny


def scene(frames=17, side=64):
    ramp = torch.linspace(0.2, 0.7, side)
    return torch.stack(
        [ramp.expand(side, side), ramp.expand(side, side).T, ramp.flip(0).expand(side, side)],
    ).repeat(frames, 1, 1, 1)


def chain(model, windows, *, steadied, opens=()):
    """Each window's frames, where `model(last, index)` draws a window from the frame before."""
    made = [scene()]
    anchor = colour.steady(made[0], 0, None, None)
    for index in range(1, windows):
        last = made[-1][-1:]
        frames = model(last, index)
        if steadied:
            anchor = colour.steady(frames, 1, last, None if index in opens else anchor)
        made.append(frames[1:])
    return made


def drifting(last, index):
    """It redraws the given frame a little redder, then gains contrast through the window."""
    gain = torch.linspace(1.01, 1.06, 17).view(-1, 1, 1, 1)
    return (last - 0.45) * gain + 0.45 + torch.tensor([0.015, 0, -0.01]).view(1, 3, 1, 1)


def test_drift_is_held_without_a_step_at_the_seams():
    assert (chain(drifting, 12, steadied=False)[-1][-1] - scene()[0]).abs().max() > 0.3
    frames = torch.cat(chain(drifting, 12, steadied=True))
    assert (frames - scene()[0]).abs().max() < 0.01
    assert frames.diff(dim=0).abs().max() < 0.002


@pytest.mark.parametrize(("dimming", "opens"), [(0.95, [3]), (0.5, [])], ids=["slight, by a new scene", "large"])
def test_a_change_that_is_meant_stays(dimming, opens):
    def dusk(last, index):
        return last * torch.linspace(1, dimming if index == 3 else 1, 17).view(-1, 1, 1, 1)

    ending = chain(dusk, 8, steadied=True, opens=opens)[-1][-1]
    tolerance = 0.025 + 0.1 * (1 - dimming)
    assert (ending - scene()[0] * dimming).abs().max() < tolerance


def test_a_slow_change_of_light_stays_unless_the_colour_is_held(demo, monkeypatch):
    def dusk(window, recipe, steps):
        opening = scene(1, side=128)
        if window.history is not None:
            opening = torch.from_numpy(window.history[-1:]).permute(0, 3, 1, 2) / 255
        return Output(frames=opening * torch.linspace(1, 0.96, 17).view(-1, 1, 1, 1))

    monkeypatch.setattr(demo.model.runner, "render", dusk)

    def light_left(**fields):
        frames = demo.render(prompt="red", num_frames=1 + 6 * 16, **fields)
        return np.mean(frames[-1]) / np.mean(frames[0])

    assert light_left() == pytest.approx(0.96**6, abs=0.01)
    assert light_left(hold_colour=True) == pytest.approx(0.96, abs=0.01)


def test_a_model_of_pictures_has_no_colour_to_hold(harness_of):
    harness, _ = harness_of(tiny.flux)
    with pytest.raises(InvalidRequest, match="no use for it"):
        harness.start(prompt="red", hold_colour=True)


def test_a_stored_carry_says_whether_colours_are_held_and_an_earlier_releases_holds_them(tmp_path):
    path = tmp_path / "carry.npz"
    tail = np.zeros((1, 8, 8, 3), np.uint8)
    anchor = torch.zeros(2, 3)
    for holds_colour in (False, True):
        Carry(tail, anchor, holds_colour).save(path)
        assert Carry.load(path).holds_colour is holds_colour

    np.savez(path, tail=tail, anchor=anchor.numpy())
    assert Carry.load(path).holds_colour is True
