"""A large body is parsed as a small one is, while other requests run."""

import json
from unittest.mock import patch
from urllib.parse import parse_qsl

import gevent
import pytest
from hypothesis import given
from hypothesis import strategies as st

from farm.spec import limits
from farm.spec.errors import TooLarge
from farm_api import pacing, parsing


def test_another_greenlet_runs_during_a_parse(monkeypatch):
    monkeypatch.setattr(pacing, "SLICE_SECONDS", 0.001)
    text = json.dumps([{"prompt": "red", "seconds": 1.5, "n": 2}] * 30_000)
    other = gevent.spawn(lambda: None)
    assert parsing.parse_json(text.encode()) == json.loads(text)
    assert other.dead


def test_values_are_counted_but_marks_inside_strings_are_not(monkeypatch):
    monkeypatch.setattr(limits, "BODY_VALUES", 1000)
    commas = ['\\",[{' * parsing.SMALL_BYTES] * 2
    assert parsing.parse_json(json.dumps(commas)) == commas
    with pytest.raises(TooLarge):
        parsing.parse_json(json.dumps([[]] * parsing.SMALL_BYTES))


@given(st.lists(st.sampled_from(["%41", "%C3%A9", "%", "4", "+", "=", "&", "a"])).map("".join))
def test_a_form_is_read_as_the_standard_library_reads_it(body):
    with patch.object(parsing, "SMALL_BYTES", 4):
        assert list(parsing.parse_url_encoded(body.encode())) == parse_qsl(body, keep_blank_values=True)
