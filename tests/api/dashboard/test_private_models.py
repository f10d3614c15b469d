"""To other accounts a private model doesn't exist, on any page."""

import re

import pytest

from tests.support.customers import customer
from tests.support.visitor import signed_in


@pytest.fixture
def make_private(api_only):
    """Makes a model private to admins until the test ends."""
    names = []

    def restrict(name):
        names.append(name)
        api_only.client.restrict("model", name, [])

    yield restrict
    for name in names:
        api_only.client.lift_restriction("model", name)


def test_no_page_names_a_private_model(api_only, make_private):
    make_private("sdxl")
    with customer(api_only) as client, signed_in(api_only, client.key) as visitor:
        assert [path for path in ("/", "/gallery", "/models") if "sdxl" in visitor.get(path).text] == []
    with signed_in(api_only) as admin:
        assert "sdxl" in admin.get("/gallery").text


def test_the_form_offers_another_model_in_place_of_a_private_one(api_only, make_private):
    with customer(api_only) as client, signed_in(api_only, client.key) as visitor:
        job = client.submit("a red circle", model="demo")
        make_private("demo")
        for path in ("/", f"/?like={job.id}"):
            form = visitor.get(path)
            assert form.status_code == 200
            assert re.search(r"<option selected>(.+?)<", form.text)[1] != "demo"
        assert "There is no model" in visitor.get("/?model=demo").text
