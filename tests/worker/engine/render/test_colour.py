"""Colour holds steady across chained windows, unless a change is meant."""

import pytest
import torch

from farm_worker.engine.render import colour


def scene(frames=17):
    ramp = torch.linspace(0.2, 0.7, 64)
    return torch.stack(
        [ramp.expand(64, 64), ramp.expand(64, 64).T, ramp.flip(0).expand(64, 64)],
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


@pytest.mark.parametrize(
    ("dimming", "opens"),
    [(0.95, [3]), (0.5, [])],
    ids=["slight, by a new scene", "large"],
)
def test_a_change_that_is_meant_stays(dimming, opens):
    def dusk(last, index):
        return last * torch.linspace(1, dimming if index == 3 else 1, 17).view(-1, 1, 1, 1)

    ending = chain(dusk, 8, steadied=True, opens=opens)[-1][-1]
    tolerance = 0.025 + 0.1 * (1 - dimming)
    assert (ending - scene()[0] * dimming).abs().max() < tolerance
