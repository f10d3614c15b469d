"""Charges the GPU's time to the attempts that had it, and to their accounts' fair shares."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from farm_worker.protocol import Stepped
from farm_worker.supervisor.scheduler.attempt_state import AttemptState, foremost
from farm_worker.supervisor.scheduler.fair_share import FairShare

COST_STEP = 1.03
"""Between reports, a job's cost is written again once it has grown by this factor."""
CRASH_SECONDS = 60
"""What restarting the engine and loading its models again is taken to cost the other accounts."""


class GpuMeter:
    def __init__(self, shares: FairShare) -> None:
        self._shares = shares
        self._charged_at = time.monotonic()

    def charge(self, in_engine: Sequence[AttemptState], wanting_gpu: Iterable[AttemptState]) -> None:
        """Share the time since the last charge equally among the jobs that had the GPU."""
        now = time.monotonic()
        seconds = now - self._charged_at
        self._charged_at = now
        payers = [state for state in in_engine if state.decoding] or foremost(in_engine)
        accounts = {state.rank.account_id for state in wanting_gpu}
        for state in payers:
            state.gpu_seconds += seconds / len(payers)
            self._shares.charge(state.rank.account_id, seconds / len(payers), holding=accounts)

    def skip(self) -> None:
        """Charge nobody for the time since the last charge."""
        self._charged_at = time.monotonic()

    def charge_for_crash(self, suspects: Iterable[AttemptState]) -> None:
        """Penalise the account of the jobs that may have crashed the engine, if they are all of one."""
        accounts = {state.rank.account_id for state in suspects}
        if len(accounts) == 1:
            self._shares.penalise(accounts.pop(), CRASH_SECONDS)


def with_cost(state: AttemptState, report: Stepped) -> Stepped:
    """The report with the GPU time that was metered here, and its helpers'."""
    gpu_seconds = round(state.gpu_seconds + report.metrics.helper_seconds, 4)
    return replace(report, metrics=report.metrics.model_copy(update={"gpu_seconds": gpu_seconds}))


def update_costs(in_engine: Iterable[AttemptState]) -> None:
    """Let jobs' costs rise between their reports, or a long call or a compiler could run far past a budget."""
    for state in in_engine:
        latest = state.attempt.latest
        if latest is None:
            continue
        reported_seconds = latest.metrics.gpu_seconds - latest.metrics.helper_seconds
        if state.gpu_seconds > reported_seconds * COST_STEP:
            state.attempt.deliver(with_cost(state, latest))
