"""What a setback costs a job, and when the job has used up its tries."""

from dataclasses import dataclass, replace

from farm.spec.job import Failure, Setback
from farm.spec.memory_mode import MemoryMode

UNFIT = "worker_unfit"
NOT_THE_JOBS_FAULT = (UNFIT, "unavailable")
MEMORY_ADVICE = (
    "The job ran out of memory even alone and with weights offloaded. "
    "Ask for a smaller size or fewer frames, or add a worker with more memory."
)
LOSSES_TO_RUN_ALONE = 3


@dataclass(frozen=True)
class Allowance:
    """How many tries a kind of setback leaves, and the waits between them, which double."""

    tries: int
    first_wait: float
    longest_wait: float

    def wait_after(self, count: int) -> float:
        return float(min(self.first_wait * 2 ** (count - 1), self.longest_wait))


CRASHES = Allowance(tries=3, first_wait=1, longest_wait=30)
LOST_LEASES = Allowance(tries=20, first_wait=0.25, longest_wait=30)
WORKER_TROUBLE = Allowance(tries=20, first_wait=0.5, longest_wait=400)
"""About an hour in all. A worker in trouble takes no jobs, so only a job that keeps causing it gets this far."""


@dataclass(frozen=True)
class RetryState:
    crashes: int
    losses: int
    """Attempts that ended through a lost lease, or through trouble of their worker's."""
    memory_mode: MemoryMode
    wait: float = 0
    failure: Failure | None = None


def judge(before: RetryState, setback: Setback, cause: Failure, *, advanced: bool, shared: bool) -> RetryState:
    """The job's state after a setback.

    `advanced`: the attempt stored new work. `shared`: other jobs were in the engine too.
    """
    if setback == "out_of_memory":
        return _spare_more_memory(before, shared=shared)
    if setback == "crashed" and shared:
        return _alone(before)  # any of them may be to blame, so each is tried apart at no cost
    if advanced:
        return before
    if setback == "lost":
        after = replace(before, losses=before.losses + 1)
        if after.losses >= LOSSES_TO_RUN_ALONE:
            after = _alone(after)  # a job that takes its whole worker down shows only as lost leases
        return _charge(after, after.losses, LOST_LEASES, cause)
    if setback != "released":
        after = replace(before, crashes=before.crashes + 1)
        return _charge(after, after.crashes, CRASHES, cause)
    if cause.code in NOT_THE_JOBS_FAULT:
        after = replace(before, losses=before.losses + 1)
        return _charge(after, after.losses, WORKER_TROUBLE, Failure(code=UNFIT, message=cause.message))
    return before


def _spare_more_memory(before: RetryState, *, shared: bool) -> RetryState:
    if before.memory_mode == MemoryMode.OFFLOADED:
        return replace(before, failure=Failure(code="out_of_memory", message=MEMORY_ADVICE))
    least = MemoryMode.ALONE if shared else MemoryMode.TILED
    return replace(before, memory_mode=max(MemoryMode(before.memory_mode + 1), least))


def _alone(state: RetryState) -> RetryState:
    return replace(state, memory_mode=max(state.memory_mode, MemoryMode.ALONE))


def _charge(state: RetryState, count: int, allowance: Allowance, cause: Failure) -> RetryState:
    if count < allowance.tries:
        return replace(state, wait=allowance.wait_after(count))
    return replace(state, failure=Failure(code=cause.code, message=f"Gave up after {count} tries. {cause.message}"))
