"""A form is read as the JSON that it stands for."""

from hypothesis import given, settings
from hypothesis import strategies as st
from openai._qs import Querystring
from werkzeug.datastructures import MultiDict

from farm.spec.errors import InvalidRequest
from farm_api.forms import nested

WORD = st.sampled_from(["a", "b", "c_d"])
SCENES = st.lists(st.fixed_dictionaries({"prompt": WORD, "seconds": WORD}), min_size=1, max_size=3)
LEAF = WORD | st.lists(WORD, min_size=1, max_size=3) | SCENES


@settings(max_examples=50)
@given(st.dictionaries(WORD, LEAF | st.dictionaries(WORD, LEAF, min_size=1)))
def test_a_form_reads_back_what_the_openai_package_put_in(fields):
    assert nested(MultiDict(Querystring(array_format="brackets").stringify_items(fields)).lists()) == fields


@given(st.lists(st.text("ab[]", max_size=8)))
def test_any_field_names_are_read_or_refused(names):
    try:
        assert isinstance(nested((name, ["x"]) for name in names), dict)
    except InvalidRequest as error:
        assert "differ in shape" in error.message
