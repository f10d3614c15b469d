"""The app as a whole."""

import re

from farm.server.services import Services
from farm_api.app import create_app


def test_the_reference_describes_every_route_of_the_api(api_only):
    rules = create_app(Services.connect(api_only.settings)).url_map.iter_rules()
    served = {
        (method.lower(), re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", rule.rule))
        for rule in rules
        for method in rule.methods - {"HEAD", "OPTIONS"}
        if rule.rule.startswith("/v1/")
    }
    paths = api_only.http.get("/openapi.json").json()["paths"]
    assert ("get", "/v1/models") in served
    assert served - {(method, path) for path, methods in paths.items() for method in methods} == set()
