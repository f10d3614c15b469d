"""Scenes that cut, start or end on pictures, and have seeds of their own."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from farm.models import presets
from farm.server.jobs.stored import stored
from farm.spec.errors import InvalidRequest
from farm.spec.plan import count_parts, make_plan
from farm.spec.request import JobRequest
from farm.spec.resolve import resolve

DEMO = presets.demo_card()
ENDS_ON_PICTURES = DEMO.model_copy(
    update={"inputs": ["image", "last_image"], "input_sets": [], "input_needs": {"last_image": ["image"]}}
)
CANNOT_CONTINUE = DEMO.model_copy(update={"motion": DEMO.motion.model_copy(update={"continuation": None})})
SCENE = {"prompt": "a", "seconds": 2}
SCENES = st.fixed_dictionaries(
    {"prompt": st.sampled_from("ab"), "seconds": st.floats(0.6, 5)},
    optional={"seed": st.integers(0, 9), "negative_prompt": st.just("c")},
)


def plan_of(card=DEMO, **fields):
    request = resolve(JobRequest(model="demo", **fields), card)
    assert resolve(request, card) == request
    return make_plan(request, card)


def described(plan, numbers):
    """What each window renders and shows, whatever its place in the video."""
    windows = {number: plan.window(number) for number in numbers}
    return [
        (replace(window, played=None, shot_start=0, after_cut=False), plan.seed_of(number), plan.picks(window))
        for number, window in windows.items()
    ]


@settings(max_examples=40)
@given(st.lists(st.lists(SCENES, min_size=1, max_size=3), min_size=1, max_size=4), st.sampled_from([5, 8, 23.976]))
def test_each_shot_is_planned_as_a_job_of_its_own_would_be(shots, fps):
    scenes = [scene | {"cut": index == 0} for shot in shots for index, scene in enumerate(shot)]
    film = plan_of(scenes=scenes, fps=fps, seed=4)
    for shot, numbers in zip(shots, film.shots, strict=True):
        alone = plan_of(scenes=shot, fps=fps, seed=4)
        assert described(film, numbers) == described(alone, range(alone.total_windows))
    played = [frame for window in film.windows for frame in window.played]
    assert played == list(range(len(played)))


@pytest.mark.parametrize(("shots", "n", "gpus"), [(1, 1, None), (3, 2, None), (7, 1, 3), (50, 3, None)])
def test_parts_are_whole_shots_and_hold_every_window_once(shots, n, gpus):
    fields = {"scenes": [{"prompt": "a", "seconds": 3, "cut": True}] * shots, "n": n, "gpus": gpus}
    count = count_parts(JobRequest(**fields))
    plan = plan_of(**fields)
    parts = [plan.part(part, count) for part in range(count)]
    assert count == min(shots * n, gpus or 64)
    assert [number for part in parts for number in part] == list(range(plan.total_windows))
    assert all(plan.window(part.start).opens_shot for part in parts)


def test_a_scenes_seed_serves_it_and_those_that_carry_on_from_it():
    scenes = [SCENE, SCENE | {"seed": 70}, SCENE, SCENE | {"cut": True}]
    plan = plan_of(scenes=scenes, seed=10, n=2)
    other = plan_of(scenes=scenes, seed=20)
    assert [plan.seed_of(number) for number in (0, 1, 3, 4, 5, 7)] == [10, 70, 10, 11, 71, 11]
    assert plan.seed_of(2) == other.seed_of(2) != 70


def test_each_window_is_given_only_its_own_pictures():
    scenes = [
        {"prompt": "a", "seconds": 4, "last_image": "file_1"},
        SCENE | {"image": "file_2"},
        SCENE | {"cut": True},
        SCENE,
    ]
    plan = plan_of(ENDS_ON_PICTURES, scenes=scenes, inputs={"image": "file_3", "last_image": "file_4"})
    assert [(window.opening, window.inputs) for window in plan.windows] == [
        ("image", {}),
        (None, {"last_image": "scenes.0.last_image"}),
        ("scenes.1.image", {}),
        (None, {}),
        (None, {"last_image": "last_image"}),
    ]


def test_a_model_that_cannot_continue_makes_a_film_of_short_shots():
    plan = plan_of(CANNOT_CONTINUE, scenes=[SCENE, SCENE | {"image": "file_1"}], inputs={"image": "file_2"})
    assert [window.inputs for window in plan.windows] == [{"image": "image"}, {"image": "scenes.1.image"}]


@pytest.mark.parametrize(
    ("card", "second", "fields", "param"),
    [
        (DEMO, {"last_image": "file_1"}, {}, "scenes.1.last_image"),
        (DEMO, {"negative_prompt": "blue"}, {"guidance_scale": 1}, "scenes.1.negative_prompt"),
        (DEMO, {"cut": True, "seconds": 0.01}, {}, "scenes"),
        (DEMO, {"cut": True}, {"format": "latents"}, "scenes"),
        (DEMO, {"cut": True}, {"inputs": {"latents": "file_1"}}, "scenes"),
        (DEMO.model_copy(update={"inputs": []}), {"image": "file_1"}, {}, "scenes.1.image"),
        (ENDS_ON_PICTURES, {"cut": True, "last_image": "file_1"}, {}, "scenes.1.last_image"),
        (CANNOT_CONTINUE, {}, {}, "scenes"),
        (CANNOT_CONTINUE, {"cut": True, "seconds": 9}, {}, "scenes"),
        (
            DEMO.model_copy(update={"required_inputs": ["image"]}),
            {"cut": True},
            {"inputs": {"image": "file_1"}},
            "scenes.1.image",
        ),
    ],
)
def test_what_a_model_cannot_do_in_a_scene_is_refused_by_name(card, second, fields, param):
    with pytest.raises(InvalidRequest, check=lambda error: error.param == param and error.message.startswith(param)):
        plan_of(card, scenes=[SCENE, SCENE | second], **fields)


@pytest.mark.parametrize(
    ("card", "fields"), [(DEMO, {"format": "latents"}), (DEMO.model_copy(update={"kind": "image", "motion": None}), {})]
)
def test_only_a_video_takes_a_soundtrack(card, fields):
    with pytest.raises(InvalidRequest, match=r"inputs\.soundtrack"):
        plan_of(card, prompt="a", inputs={"soundtrack": "file_1"}, **fields)


@pytest.mark.parametrize(("picture", "name"), [("image", "video"), ("last_image", "last_image")])
def test_a_video_has_one_start_and_one_end(picture, name):
    with pytest.raises(ValidationError, match="Give only one"):
        JobRequest(scenes=[SCENE | {picture: "file_1"}], inputs={name: "file_2"})


def test_a_plain_scene_is_stored_as_earlier_releases_read_it():
    assert json.loads(stored(JobRequest(scenes=[SCENE])))["scenes"] == [SCENE]
