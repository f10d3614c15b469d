"""The admins' page of workers, and the count of workers that other pages show."""

from flask import Response

from farm.server.db import Tx
from farm.server.fleet import workers
from farm_api import auth
from farm_api.context import farm
from farm_api.dashboard.layout import page, private

routes = private("workers")
routes.before_request(auth.require_admin)

NOT_WORKING = ("draining", "drained", "asleep")


def count_working(tx: Tx) -> int:
    return sum(count for state, count in workers.states(tx).items() if state not in NOT_WORKING)


@routes.get("/workers")
def workers_page() -> Response:
    with farm().db.read() as tx:
        return page("workers.html", workers=workers.live(tx))
