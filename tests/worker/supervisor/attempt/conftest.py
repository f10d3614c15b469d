"""The fixtures that these tests share."""

from contextlib import closing

import pytest

from farm.server.models import registry
from tests.support import tiny
from tests.support.attempts import AttemptHarness
from tests.support.rendered_attempts import Renderer


@pytest.fixture
def harness(api_only, tmp_path):
    with closing(AttemptHarness(api_only, tmp_path)) as harness:
        yield harness


@pytest.fixture
def renderer_of(harness, tmp_path):
    """Builds a tiny pipeline, which the farm has as `tiny` until the test ends."""
    yield lambda build, **options: Renderer(harness, "tiny", tiny.saved(build, tmp_path / "model"), **options)
    with harness.site.db.begin() as tx:
        tx.run("DELETE FROM jobs")
        registry.remove(tx, "tiny", None)
