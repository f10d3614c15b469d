"""`farm render --estimate`"""

from typing import Any

from farm.cli.connect import connect
from farm.cli.terminal import duration, report
from farm.spec.admin import Estimate


def print_estimate(fields: dict[str, Any], as_json: bool) -> None:
    with connect() as farm:
        estimate = farm.client.estimate(**fields)
    report(estimate, as_json, _describe(estimate))


def _describe(estimate: Estimate) -> str:
    if estimate.gpu_seconds is None:
        sentences = ["Its cost is unknown until its model has finished a job."]
    else:
        sentences = [f"It would use about {estimate.gpu_seconds:,.1f} GPU-seconds."]
    if estimate.eta_seconds is not None:
        sentences.append(f"It would be done in about {duration(estimate.eta_seconds)}.")
    if estimate.budget_left_gpu_seconds is not None:
        sentences.append(f"The account has {estimate.budget_left_gpu_seconds:,.1f} GPU-seconds left this month.")
    return " ".join(sentences)
