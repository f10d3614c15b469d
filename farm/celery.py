"""The app for Celery's own tools, such as `celery -A farm.celery status`, on the farm that FARM_REDIS_URL names."""

import os
import sys
from typing import NoReturn

from celery.signals import celeryd_init

from farm.server.bus.app import make_app
from farm.server.settings import NO_REDIS

_redis_url = os.environ.get("FARM_REDIS_URL") or NO_REDIS
if _redis_url == NO_REDIS:
    sys.exit(
        "Error: Set FARM_REDIS_URL to the farm's Redis. For a farm that `farm up` runs, "
        "use the `set -a` command that it printed."
    )

app = make_app(_redis_url)


@celeryd_init.connect
def _refuse_to_be_a_worker(**details: object) -> NoReturn:
    sys.exit("Error: Start a worker with `farm worker`, which runs Celery's worker beside the engine.")
