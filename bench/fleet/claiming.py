"""Claims a job as a worker's scheduler does, with no worker."""

from farm.server.jobs import claim
from farm.server.queue import lanes
from farm_worker.supervisor.scheduler.fair_share import FairShare
from farm_worker.supervisor.scheduler.policy import in_order


def claim_next(db, worker_id, lease_seconds):
    claimant = claim.Claimant(worker_id, gpu_mb=0, lease_seconds=lease_seconds)
    with db.begin() as tx:
        lane = in_order(lanes.open_to(tx, gpu_mb=0), FairShare(turn_seconds=10))[0]
        [taken] = claim.take(tx, claimant, lane)
    return taken
