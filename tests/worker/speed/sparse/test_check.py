"""No head that the check passes is far past its bound: on trained attention, and on heads profiled like Wan's."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from farm_worker.speed.sparse.check import BOUND
from farm_worker.speed.sparse.layout import Grid
from tests.support import trained_attention
from tests.support.trained_attention import outcomes
from tests.support.video_heads import video_heads

pytestmark = pytest.mark.slow
VIDEO = Grid(8, 20, 24)
REACHES = [
    (1, 1, 1), (1, 2, 2), (0.3, 4, 4), (30, 1, 1), (1, 2, 3), (2, 2, 2),
    (2, 3, 3), (0.3, 30, 30), (30, 3, 3), (3, 5, 5), (4, 6, 8), None,
]  # fmt: skip
"""Local heads, spatial ones that stay in a frame, temporal ones that stay in a place, and a diffuse one."""


def scene():
    """Shapes on grainy ground, under a flat sky. A trained model makes outliers of some tokens in such flat places."""
    random = np.random.default_rng(0)
    picture = Image.new("RGB", (448, 448), "skyblue")
    picture.paste(Image.fromarray(random.integers(40, 140, (70, 112, 3), dtype=np.uint8)).resize((448, 280)), (0, 168))
    for left, top in random.integers(100, 360, (8, 2)):
        ImageDraw.Draw(picture).ellipse((left - 80, top, left, top + 60), fill=tuple(random.integers(0, 256, 3)))
    return picture


def shares_of_keys_with_most_weight(query, key):
    """For each head: the share of keys that holds 95% of a query's attention."""
    weights = torch.einsum("qhc,khc->hqk", query[0, ::61], key[0]).mul(query.shape[-1] ** -0.5).softmax(-1)
    return (weights.sort(descending=True).values.cumsum(-1) < 0.95).float().mean((1, 2))


def test_on_trained_attention_no_head_that_passed_is_off_by_twice_its_bound():
    try:
        trained_attention.load_model()
    except OSError:
        pytest.skip(f"{trained_attention.MODEL} can't be downloaded")
    found = outcomes(*trained_attention.trained_heads(scene(), side=36), Grid(1, 36, 36))
    assert found.true_errors.max() < 2 * BOUND
    assert (found.densities < 1).float().mean() > 0.5
    assert (found.densities == 1).any()
    assert found.estimated_errors.mean() == pytest.approx(float(found.true_errors.mean()), rel=0.2)


def test_heads_with_wans_published_profile_keep_their_bound_on_a_third_of_the_blocks():
    query, key, value = video_heads(VIDEO, REACHES)
    shares = shares_of_keys_with_most_weight(query, key)
    # Published for the 1.3B and the 14B: medians of 0.05 and 0.14, means of 0.14 and 0.25, 8% and 18% over a half.
    assert 0.05 <= shares.quantile(0.5) <= 0.14
    assert 0.14 <= shares.mean() <= 0.25
    assert 0.08 <= (shares > 0.5).float().mean() <= 0.18

    found = outcomes(query, key, value, VIDEO)
    assert found.true_errors.max() < 1.2 * BOUND
    assert found.densities.mean() < 1 / 3
    assert found.densities[-1] == 1
