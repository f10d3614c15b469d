"""A storyboard as people save and type it reads like a clean one, or is refused with its place and cause."""

import json

import pytest

from farm.cli.storyboard.film import is_storyboard, read_film
from farm.spec.errors import InvalidRequest
from tests.support import small_files
from tests.support.command import run, said

CLEAN = """\
seed: 7
soundtrack: music.wav
shots:
  - prompt: a red circle
    seconds: 2.5
    image: keys/door.png
  - prompt: a blue square
    seconds: 4
    cut: false
    negative_prompt: blurry
"""
SCENES = [
    {"prompt": "a red circle", "seconds": 2.5, "image": "keys/door.png"},
    {"prompt": "a blue square", "seconds": 4, "cut": False, "negative_prompt": "blurry"},
]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys" / "door.png").write_bytes(small_files.PNG)
    (tmp_path / "music.wav").write_bytes(b"RIFF\0\0\0\0WAVE")
    return tmp_path


def request(folder, content, name="story.yaml"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_film(folder / name, lambda remark: None).request


def test_pictures_and_music_are_found_beside_the_file(folder):
    assert request(folder, CLEAN) == {
        "seed": 7,
        "inputs": {"soundtrack": folder / "music.wav"},
        "scenes": [
            {"prompt": "a red circle", "seconds": 2.5, "cut": True, "image": folder / "keys/door.png"},
            {"prompt": "a blue square", "seconds": 4, "negative_prompt": "blurry"},
        ],
    }


TYPED = {
    "from Notepad": "\ufeff" + CLEAN.replace("\n", "  \r\n"),
    "from PowerShell": CLEAN.encode("utf-16"),
    "from a chat": f"```yaml\n---\n# The advert\n{CLEAN}\n  -\n```\n",
    "with tabs": CLEAN.replace("  - ", "\t-\t").replace("    ", "\t\t").replace(": ", ":\t"),
    "with tabs and spaces": CLEAN.replace("  - ", "\t- ").replace("    ", "\t  "),
    "with one more tab under a dash": CLEAN.replace("  - ", "\t- ").replace("    ", "\t\t"),
    "with one tab under a dash": CLEAN.replace("  - ", "- ").replace("    ", "\t"),
    "from a web page": CLEAN.replace("  - ", "\u00a0\u00a0\u2013 ").replace("    ", "\u00a0" * 4),
    "with curly quotes": CLEAN.replace("a red circle", "\u201ca red circle\u201d # the hero"),
    "with no spaces": CLEAN.replace("- ", "-").replace(": ", ":"),
    "in its own words": CLEAN.replace("seconds: 2.5", "Duration: 2,5 s")
    .replace("negative_prompt", "Negative prompt")
    .replace("false", "No\n    notes: ask Jo: is it #2?")
    .replace("soundtrack", "Music")
    .replace("shots", "Shots"),
    "with a Windows path": CLEAN.replace("keys/door.png", '"keys\\door.png"'),
    "as scenes": CLEAN.replace("shots", "scenes").replace("    cut: false\n", "").replace("2.5", "2.5\n    cut: yes"),
    "with blocks": CLEAN.replace("a red circle", ">\n      a red\n      circle").replace(" square", "\n      square"),
}


@pytest.mark.parametrize("how", TYPED)
def test_a_typed_storyboard_reads_like_a_clean_one(folder, how):
    assert request(folder, TYPED[how]) == request(folder, CLEAN)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("story.json", json.dumps({"seed": 7, "inputs": {"soundtrack": "music.wav"}, "shots": SCENES})),
        ("story.json", f"```json\n{json.dumps({'seed': 7, 'music': 'music.wav', 'shots': SCENES})}\n```\n"),
        ("story.yaml.txt", CLEAN),
    ],
)
def test_other_kinds_of_file_give_the_same_film(folder, name, content):
    assert request(folder, content, name) == request(folder, CLEAN)


def test_json_lines_may_say_that_a_shot_is_no_cut(folder):
    lines = "\n".join(map(json.dumps, SCENES))
    assert request(folder, lines, "story.jsonl")["scenes"] == request(folder, CLEAN)["scenes"]


def test_tabs_may_nest_a_field_of_a_scene(folder):
    text = "- seconds: 1\n\tparams:\n\t\tflow_shift: 3\n\tprompt: |\n\t\tred\n\tmetadata:\n\t\tseed: 5\n"
    assert request(folder, text) == {
        "params": {"flow_shift": 3},
        "scenes": [{"prompt": "red", "seconds": 1, "cut": True}],
    }


def test_a_shot_list_that_is_far_too_long_is_refused_in_one_pass(folder):
    with pytest.raises(InvalidRequest, match="at most 500"):
        request(folder, "prompt,seconds,model\n" + "red,1,demo\n" * 20_000, "shots.csv")


def test_three_decimals_are_no_thousands(folder):
    assert request(folder, CLEAN.replace("2.5", "2.375"))["scenes"][0]["seconds"] == 2.375


def test_a_scene_may_rejoin_the_job_that_the_command_line_names(folder):
    story = "scenes:\n- {prompt: a, seconds: 1, rejoin: Yes}\n- {prompt: b, seconds: 1}\n"
    (folder / "story.yaml").write_text(story)
    assert read_film(folder / "story.yaml", print).request["scenes"][0]["rejoin"]


def test_a_shot_list_becomes_one_film(folder):
    rows = [
        "Shot;Prompt;Duration;Image;Cut;Negative;Music;Steps",
        "1;a red circle;2,5;keys\\door.png;;;music.wav;8",
        "2;a blue square;4;;no;blurry;;8",
    ]
    as_storyboard = request(folder, CLEAN.replace("seed: 7", "steps: 8"))
    assert request(folder, "\n".join(rows), "shots.csv") == as_storyboard


@pytest.mark.parametrize(
    "prompt",
    [
        "no",
        "1984",
        "Close-up: a door",
        "take #2",
        '"Go," she says',
        "[wide] a door",
        "*a* door",
        "50% grey:",
        "it's 'on'",
    ],
)
def test_a_prompt_is_the_text_that_was_typed(folder, prompt):
    assert request(folder, f"- prompt: {prompt}\n  seconds: 1")["scenes"][0]["prompt"] == prompt


def test_the_lines_of_a_block_are_left_as_they_are(folder):
    text = "- prompt: |\n    seed:a plant\n    image: #1\n  seconds: 1"
    assert request(folder, text)["scenes"][0]["prompt"] == "seed:a plant\nimage: #1"


def test_nested_fields_and_aliases_have_their_types(folder):
    text = """\
params: {flow_shift: 3, sigmas: [1, 0.5]}
loras: [ink:0.8, {name: film, scale: 2}]
hold_colour: yes
shots:
  - &usual {prompt: red, seconds: 1}
  - {<<: *usual, prompt: blue}
"""
    read = request(folder, text)
    assert read["params"] == {"flow_shift": 3, "sigmas": [1, 0.5]}
    assert read["loras"] == [{"name": "ink", "scale": 0.8}, {"name": "film", "scale": 2}]
    assert read["hold_colour"] is True
    assert read["scenes"][1] == {"prompt": "blue", "seconds": 1, "cut": True}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("  - prompt: a blue", "    prompt: a blue"), "line 7: 'prompt' is there twice"),
        (CLEAN.replace("seconds: 4", "secnds: 4"), r"scene 2 \(line 7\): There is no field 'secnds'. Did you mean"),
        (CLEAN.replace("    seconds: 4\n", ""), r"scene 2 \(line 7\): seconds"),
        (CLEAN.replace("seconds: 4", "seconds: long"), r"scene 2 \(line 7\): seconds: 'long' is not a number"),
        (CLEAN.replace("door.png", "gate.png"), r"scene 1 \(line 4\): image: There is no file"),
        (CLEAN.replace("cut: false", "steps: 4"), r"scene 2 \(line 7\): num_inference_steps: A film has one"),
        (CLEAN.replace("    cut", "   cut"), "line 9: This is not YAML"),
        (CLEAN.replace("seed: 7", "seed: -1"), "story.yaml: seed"),
        (CLEAN.replace("red", "r\xe9d").encode("latin-1"), "line 4: This is not UTF-8"),
        ("shots:\n  - a red circle", "scene 1: A scene needs"),
        (f"smooth: yes\n{CLEAN}", "line 1: smooth: Give the frame rate"),
        ("shots: []", "has no scenes"),
        ("", "It needs one list"),
        ("shots: &all [*all]", "nested too deeply"),
    ],
)
def test_what_is_wrong_is_named_with_its_place(folder, content, words):
    with pytest.raises(InvalidRequest, match=words):
        request(folder, content)


def test_a_prompt_that_ends_like_a_files_name_is_still_a_prompt(folder):
    (folder / "my story.yaml").touch()
    assert is_storyboard(str(folder / "my story.yaml"))
    assert is_storyboard("missing.yml")
    assert not is_storyboard("a screen that shows config.yaml")


def test_the_command_submits_one_job_and_its_options_overrule_the_file(api_only, folder):
    (folder / "story.yaml").write_text(CLEAN)
    first = said(api_only, "render", folder / "story.yaml", "--no-wait")
    second = said(api_only, "render", folder / "story.yaml", "--no-wait", "--seed", 0, "--reuse", first["id"])
    assert first["request"]["scenes"][0]["image"].startswith("file_")
    assert first["request"]["inputs"]["soundtrack"].startswith("file_")
    assert [job["request"]["seed"] for job in (first, second)] == [7, 0]
    assert second["request"]["reuse"] == first["id"]


def test_a_storyboard_may_ask_for_its_film_to_be_smoothed(api_only, folder):
    (folder / "story.yaml").write_text(f"Smooth: 32 fps\n{CLEAN}")
    last = said(api_only, "render", folder / "story.yaml", "--no-wait")
    drawn, smoothed = api_only.client.get_batch(last["batch"]).jobs
    assert (len(drawn.request["scenes"]), smoothed.model, smoothed.request["fps"]) == (2, "smooth", 32)


def test_the_farms_refusal_names_the_scene(api_only, folder):
    (folder / "story.yaml").write_text(CLEAN + "    last_image: keys/door.png\n")
    refusal = run(api_only, "render", folder / "story.yaml", "--no-wait", code=2).stderr
    assert "story.yaml, scene 2 (line 7): last_image: demo takes no such input" in refusal
