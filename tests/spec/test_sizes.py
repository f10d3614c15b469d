"""A job with a picture and no size has the picture's shape, at the model's area."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farm.models import presets
from farm.spec import limits, sizes
from farm.spec.request import JobRequest

FREE = presets.demo_card().model_copy(update={"sizes": None})


def shaped(picture, usual, **card_fields):
    request = JobRequest(prompt="a", width=usual[0], height=usual[1])
    sized = sizes.shaped_like(picture, request, FREE.model_copy(update=card_fields))
    return sized.width, sized.height


@pytest.mark.parametrize(
    ("picture", "usual", "multiple", "expected"),
    [
        ((1080, 1920), (1280, 704), 32, (704, 1248)),
        ((1920, 1080), (1280, 704), 32, (1248, 704)),
        ((1080, 1920), (832, 480), 16, (480, 832)),
        ((832, 1104), (1280, 704), 32, (800, 1088)),
        ((300, 300), (1024, 1024), 8, (1024, 1024)),
    ],
)
def test_sizes_are_those_of_wans_makers(picture, usual, multiple, expected):
    assert shaped(picture, usual, size_multiple=multiple) == expected


sides = st.integers(1, 8000)


@given(st.tuples(sides, sides), st.sampled_from([(832, 480), (1280, 720), (4096, 4096)]), st.sampled_from([1, 16, 32]))
def test_a_size_is_one_that_the_model_draws_and_its_output_keeps_it(picture, usual, multiple):
    width, height = shaped(picture, usual, size_multiple=multiple)
    assert width % max(2, multiple) == height % max(2, multiple) == 0
    assert width * height <= usual[0] * usual[1]
    assert max(width, height) <= limits.SIDE
    assert shaped((width, height), usual, size_multiple=multiple) == (width, height)
    if 1 / 3 < picture[0] / picture[1] < 3:
        assert width / height == pytest.approx(picture[0] / picture[1], rel=0.1)
        assert width * height > 0.9 * usual[0] * usual[1]


def test_a_model_with_a_list_of_sizes_takes_the_nearest_shape_and_then_the_nearest_area():
    listed = [(832, 480), (720, 1280), (480, 854), (450, 800), (640, 640)]
    assert shaped((900, 1600), (832, 480), sizes=listed) == (450, 800)


@pytest.mark.parametrize(
    ("names", "fields", "expected"),
    [
        (["last_image", "image"], {}, "image"),
        (["mask", "video"], {}, "video"),
        (["reference_images"], {}, None),
        (["image"], {"width": 64}, None),
    ],
)
def test_only_a_picture_that_fills_the_frame_shapes_a_job_that_names_no_side(names, fields, expected):
    request = JobRequest(prompt="a", inputs=dict.fromkeys(names, "file_1"), **fields)
    assert sizes.shaping_input(request, FREE) == expected
    assert sizes.shaping_input(request, presets.demo_card()) is None
