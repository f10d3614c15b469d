"""The retry policy: what a setback costs a job, and when the job has used up its chances."""

from dataclasses import dataclass, replace

from farm.spec.job import Failure, Setback
from farm.spec.memory_mode import MemoryMode

MOST_CRASHES = 3
MOST_LOSSES = 20
LONGEST_WAIT = 30
UNFIT, UNFIT_LOSSES = "worker_unfit", 4
"""A worker's trouble counts as that many lost leases. The job may be its cause: it may be what fills every disk."""
MEMORY_ADVICE = (
    "The job ran out of memory even alone and with weights offloaded. "
    "Ask for a smaller size or fewer frames, or add a worker with more memory."
)


@dataclass(frozen=True)
class RetryState:
    crashes: int
    losses: int
    thrift: MemoryMode
    wait: float = 0
    failure: Failure | None = None


def judge(before: RetryState, setback: Setback, cause: Failure, *, advanced: bool, shared: bool) -> RetryState:
    """`advanced`: the attempt moved the durable checkpoint. `shared`: other jobs were in the engine too."""
    if setback == "out_of_memory":
        thrift = max(before.thrift + 1, MemoryMode.ALONE if shared else MemoryMode.TILED)
        if thrift > MemoryMode.OFFLOADED:
            return replace(before, failure=Failure(code="out_of_memory", message=MEMORY_ADVICE))
        return replace(before, thrift=MemoryMode(thrift))
    if setback == "crashed" and shared:
        return replace(before, thrift=max(before.thrift, MemoryMode.ALONE))
    if cause.code == UNFIT and not advanced:
        losses = before.losses + UNFIT_LOSSES
        return replace(before, losses=losses, failure=cause if losses >= MOST_LOSSES else None)
    if setback == "released" or advanced:
        return before
    if setback == "lost":
        # A job that takes its whole worker down shows only as lost leases, so it is parted from its batch-mates too.
        losses = before.losses + 1
        thrift = max(before.thrift, MemoryMode.ALONE if losses >= 3 else MemoryMode.NONE)
        return _charge(replace(before, losses=losses, thrift=thrift), losses, MOST_LOSSES, 0.125, cause)
    return _charge(replace(before, crashes=before.crashes + 1), before.crashes + 1, MOST_CRASHES, 0.5, cause)


def _charge(standing: RetryState, count: int, most: int, unit: float, cause: Failure) -> RetryState:
    if count < most:
        return replace(standing, wait=min(LONGEST_WAIT, unit * 2**count))
    return replace(standing, failure=Failure(code=cause.code, message=f"Gave up after {count} tries. {cause.message}"))
