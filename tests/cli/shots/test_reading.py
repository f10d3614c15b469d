"""A list as people and spreadsheets save it reads like a clean one, or is refused with its row and cause."""

import csv
import io
import json
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.cli.shots import names
from farm.cli.shots.shot import read
from farm.spec.errors import InvalidRequest

CLEAN = [
    {"prompt": "a red circle, moving left", "seconds": 2.5, "seed": 1234, "name": "café"},
    {"prompt": "a blue square", "num_inference_steps": 8},
]
HEADER = "prompt,seconds,seed,name,steps\n"
ROWS = '"a red circle, moving left",2.5,1234,café,\na blue square,,,,8\n'


def shots(content, path="shots.csv", **defaults):
    content = content if isinstance(content, bytes) else content.encode()
    return read(io.BytesIO(content), Path(path), defaults, lambda remark: None)


def requests(*arguments, **defaults):
    return [shot.request for shot in shots(*arguments, **defaults)]


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ROWS,
        "\ufeff" + (HEADER + ROWS).replace("\n", "\r\n"),
        "sep=;\rPrompt ; SECONDS;Seed;File name;Num inference steps;\ra red circle, moving left;2,5;1.234;café;;\r"
        ";;;;\ra blue square;;;;8,0",
        "Week 12, by seed\n\n" + HEADER + "\n  \n,,,,\n" + ROWS + HEADER + "# done\nTotal,2.5,1234,,8\n",
        "prompt\tduration\tseed\tname\tsteps\na red circle, moving left\t2.5 s\t1 234\tcafé\na blue square\t\t\t\t8",
        json.dumps(CLEAN, indent=2),
        json.dumps({"jobs": CLEAN}),
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, CLEAN)),
    ],
)
def test_a_file_as_it_is_really_saved_gives_the_same_jobs(text):
    assert [shot.key for shot in shots(text, "-")] == [shot.key for shot in shots(HEADER + ROWS)]
    assert requests(text, "-") == CLEAN


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "row 1: There is no header"),
        (HEADER, "has no shots"),
        ("prompt,sead\nred,1", "row 1: There is no field 'sead'. Did you mean 'seed'?"),
        ("prompt,steps,Num Inference Steps\nred,1,2", "row 1: Two columns mean num_inference_steps"),
        ("prompt,seconds\nred,2,5", "row 2: '5' is in column 3, which has no heading"),
        ('prompt,seconds\nred,2\n"blue,3\ngreen,4', "row 3: A quote is misplaced or never closed"),
        ('Title\nprompt,fps\n"red\nand blue",8\n\nred,900', "row 5: fps: Input should be less than or equal to 120"),
        ("prompt;seconds\nred;1.500", "row 2: seconds: '1.500' could be 1.5 or 1500"),
        ("prompt,seed\nred,1.23457E+11", "row 2: seed: '1.23457E+11' may have lost digits"),
        ("prompt,seed\nred,1.5\n#NAME?,1", "not a whole number.\nshots.csv, row 3: prompt: The spreadsheet left"),
        ("name,prompt\nintro,", "row 2: prompt: It is empty"),
        ("name,prompt\nIntro,red\nintro.mp4,blue", "row 3: name: It would be saved as 'intro', like row 2"),
        ("name,prompt,n\na,red,2\na-1,blue,", "row 3: name: It would be saved as 'a-1'"),
        ("prompt,image\nred,nowhere.png", "row 2: inputs.image: There is no file 'nowhere.png'"),
        ("prompt,size,width\nred,64x64,32", "gives width twice"),
        ("prompt\nred\ncafé".encode("cp1252"), "line 3: This is not UTF-8 text. In Excel, save it as 'CSV UTF-8'"),
        ("prompt\nred".encode("utf-16"), "not UTF-8"),
        ('{"prompt": "red"}\n\n{"prompt": "red", "seed": true}', "line 3: seed: This can't be true or false"),
        ('[{"prompt": "red"},\n]', "line 2: Expecting value"),
        ('[{"prompt": "red", "prompt": "blue"}]', "'prompt' is there twice"),
        pytest.param("[" * 100_000, "recursion", id="deep"),
        pytest.param("prompt\n" + "red\n" * 10_001, "row 10002: The limit is 10000 shots", id="long"),
    ],
)
def test_a_mistake_is_named_with_its_row(text, words):
    with pytest.raises(InvalidRequest, match="Nothing was submitted") as refused:
        shots(text, "shots.json" if text[:1] in ("[", "{") else "shots.csv")
    assert words in refused.value.message


def test_columns_reach_every_part_of_a_request(tmp_path):
    (tmp_path / "refs").mkdir()
    picture = tmp_path / "refs/job_site.png"
    picture.write_bytes(b"1")
    text = (
        "Shot;prompt;size;fps;image;LoRAs;params.flow_shift;params.tile;webhook;name;Quality\n"
        "007;red;1280 x 720;23,976;refs\\job_site.png;ink:0,8, film;1,5;TRUE;https://example.com/hook;a.mov;Fast"
    )
    [shot] = shots(text, tmp_path / "shots.csv", seconds=3, quality="exact")
    assert shot.request == {
        "prompt": "red",
        "width": 1280,
        "height": 720,
        "fps": 23.976,
        "seconds": 3,
        "quality": "fast",
        "name": "a.mov",
        "format": "mov",
        "inputs": {"image": picture},
        "metadata": {"shot": "007"},
        "loras": [{"name": "ink", "scale": 0.8}, {"name": "film"}],
        "params": {"flow_shift": 1.5, "tile": True},
        "webhook": {"url": "https://example.com/hook"},
    }
    picture.write_bytes(b"2")
    assert shots(text, tmp_path / "shots.csv", seconds=3)[0].key != shot.key


def test_a_field_that_is_true_or_false_is_read_from_every_kind_of_list():
    wanted = [{"prompt": "red", "hold_colour": True}]
    assert requests("prompt,hold colour\nred,TRUE") == wanted
    assert requests(json.dumps(wanted), "shots.json") == wanted
    assert requests("prompt\nred", hold_colour=True) == wanted


def test_a_shots_key_is_the_one_in_the_logs_of_earlier_releases():
    assert [shot.key for shot in shots(HEADER + ROWS)] == [
        "aec6d1b11b69cdab34dd47bea912087b",
        "3f98156c5aba7d4fa38590673af5d5f9",
    ]


def test_a_lone_column_keeps_its_commas_and_a_rows_own_length_beats_the_default():
    assert requests("prompt\nred, round; slow") == [{"prompt": "red, round; slow"}]
    assert requests("prompt,frames\nred,9", seconds=3) == [{"prompt": "red", "num_frames": 9}]


def test_a_shot_keeps_its_name_when_rows_move_and_equal_rows_are_separate_takes():
    before = shots("prompt\nred\nred")
    after = shots("prompt,priority\nblue,\nred,5\nred,")
    assert [shot.stem for shot in before] == [shot.stem for shot in after[1:]]
    assert len({shot.key for shot in after}) == 3


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.text("ab ,;|\t\"'\né🦊", max_size=20), st.integers(1, 9999)), min_size=1, max_size=4),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ",")]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_spreadsheet_writes_comes_back(rows, marks, quoting):
    separator, decimal_mark = marks
    file = io.StringIO()
    writer = csv.writer(file, delimiter=separator, quoting=quoting)
    writer.writerow(["prompt", "seconds"])
    for text, hundredths in rows:
        writer.writerow([f"x{text}x", str(hundredths / 100).replace(".", decimal_mark)])
    assert requests(file.getvalue()) == [
        {"prompt": f"x{text}x", "seconds": hundredths / 100} for text, hundredths in rows
    ]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(["..", ".", "/", "\\", "C:", "nul", " ", "\n", "é" * 90, "a", ".mp4"]), max_size=6))
def test_a_name_is_one_plain_file_name_on_every_system(parts):
    name = names.stem("".join(parts)) + ".mp4"
    assert PurePosixPath(name).parts == PureWindowsPath(name).parts == (name,)
    assert not (name.startswith(".") or PureWindowsPath(name).is_reserved() or len(name.encode()) > 255)
