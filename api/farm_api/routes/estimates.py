"""/v1/estimates"""

from flask import Response

from farm.server.jobs import estimates
from farm.spec.admin import Estimate
from farm.spec.request import JobRequest
from farm_api.auth import keyed
from farm_api.context import caller, farm, reply

routes = keyed("estimates")


@routes.post("/estimates", responses={200: Estimate})
def estimate_job(body: JobRequest) -> Response:
    """Say what a job would cost and when it would be done, and submit nothing"""
    with farm().db.read() as tx:
        return reply(estimates.estimate(tx, farm().intake, caller(), body))
