"""Options that the previous release doesn't know must not stop its workers reading the registry."""

from farm.models import presets
from farm.server.models import registry
from farm.server.models.stored_options import FIRST_OPTIONS, LATER


def test_every_row_has_only_the_first_options_and_reads_back_whole(api_only):
    rows = api_only.sql("SELECT options FROM models")
    assert all(row["options"].keys() <= FIRST_OPTIONS for row in rows)
    with api_only.db.read() as tx:
        for preset in presets.presets():
            wanted = preset.options.model_copy(update={"memory": presets.memory_of(preset.name)})
            assert registry.get(tx, preset.name).options.model_dump() == wanted.model_dump()


def test_an_older_worker_refuses_only_a_preset_that_it_would_render_wrongly(api_only):
    rows = api_only.sql("SELECT name, options FROM models WHERE preset")
    refused = {row["name"] for row in rows if LATER in row["options"].get("defaults", {})}
    assert refused == {model.name for model in presets.presets() if model.options.sigmas or model.options.runner}


def test_options_that_could_not_be_read_back_are_refused(api_only):
    too_large = {"defaults": {"prompt": "a" * 16_000}, "timesteps": list(range(1000, 0, -1))}
    for options in (too_large, {"defaults": {LATER: 1}}, {"sigmas": [0.5, 1]}, {"sigmas": [1], "timesteps": [9, 5]}):
        reply = api_only.http.post("/v1/models", json={"name": "odd", "source": "a/b", "options": options})
        assert reply.status_code == 422, reply.text
