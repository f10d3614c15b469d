"""/metrics, for Prometheus. All of it comes from Postgres, so every API process gives the same answer."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from flask import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from farm.server.db import Tx
from farm.server.fleet import usage, workers
from farm.server.jobs import endings
from farm.server.jobs.endings import Count
from farm.server.queue import autoscaling
from farm.spec.admin import WorkerState
from farm.spec.fleet import ModelDemand
from farm.spec.job import FAILURE_CODES
from farm_api.auth import keyed
from farm_api.context import farm

GAUGES = {
    "queued": ("farm_jobs_queued", "Jobs that are ready to run."),
    "blocked": ("farm_jobs_blocked", "Jobs that wait for another job's output."),
    "running": ("farm_jobs_running", "Jobs that a worker holds."),
    "backlog_gpu_seconds": ("farm_backlog_gpu_seconds", "Estimated work in queued and running jobs."),
    "oldest_wait_seconds": ("farm_oldest_wait_seconds", "How long the oldest queued job has been ready."),
    "workers": ("farm_model_workers", "Live workers that would take the model's jobs."),
    "wanted_workers": ("farm_wanted_workers", "Workers that would clear the backlog in the target time."),
    "paused": ("farm_model_paused", "1 while an admin has paused the model."),
}
COUNTERS = {
    "gpu_seconds": ("farm_gpu_seconds", "Engine time used."),
    "succeeded": ("farm_jobs_succeeded", "Jobs that have succeeded."),
}
HISTOGRAMS = {
    "wait": ("farm_job_wait_seconds", "From a job's being ready to its first attempt. Counted when it ends."),
    "render": ("farm_job_render_seconds", "From a job's first attempt to its success."),
}

routes = keyed("metrics", admin=True)
routes.url_prefix = None


@dataclass(frozen=True)
class Scrape:
    tx: Tx

    def collect(self) -> Iterator[Metric]:
        demands = autoscaling.queue(self.tx, farm().settings.target_backlog_seconds).models
        yield from self._model_gauges(demands)
        yield self._worker_gauge()
        yield from self._usage_counters()
        yield GaugeMetricFamily(
            "farm_keeper_lag_seconds", "How long work has waited for a keeper.", endings.keeper_lag_seconds(self.tx)
        )
        counts = endings.counts(self.tx)
        # Prometheus sees a rise only from an earlier sample, so a model's series are there from its first job.
        in_use = {demand.model for demand in demands if demand.queued or demand.blocked or demand.running}
        models = sorted(in_use | {count.model for count in counts})
        yield _failures(models, counts)
        for measure in HISTOGRAMS:
            yield _histogram(measure, models, counts)

    def _model_gauges(self, demands: Sequence[ModelDemand]) -> Iterator[Metric]:
        for field, (name, meaning) in GAUGES.items():
            gauge = GaugeMetricFamily(name, meaning, labels=["model"])
            for demand in demands:
                gauge.add_metric([demand.model], getattr(demand, field))
            yield gauge

    def _worker_gauge(self) -> Metric:
        gauge = GaugeMetricFamily("farm_workers", "Live workers.", labels=["state"])
        counts = workers.states(self.tx)
        for state in get_args(WorkerState):
            if state != "stopped":
                gauge.add_metric([state], counts.get(state, 0))
        return gauge

    def _usage_counters(self) -> Iterator[Metric]:
        totals = usage.totals(self.tx)
        for field, (name, meaning) in COUNTERS.items():
            counter = CounterMetricFamily(name, meaning, labels=["account", "model"])
            for total in totals:
                # Folding changes a sum's last digit, and Prometheus would take the slightest fall for a restart.
                counter.add_metric([total.account, total.model], round(getattr(total, field), 4))
            yield counter


def _failures(models: Collection[str], counts: Sequence[Count]) -> Metric:
    failed = {(model, code): 0 for model in models for code in FAILURE_CODES}
    failed |= {(count.model, count.label): count.jobs for count in counts if count.measure == "failures"}
    counter = CounterMetricFamily("farm_jobs_failed", "Jobs that have failed.", labels=["model", "code"])
    for labels, jobs in failed.items():
        counter.add_metric(labels, jobs)
    return counter


def _histogram(measure: str, models: Collection[str], counts: Sequence[Count]) -> Metric:
    name, meaning = HISTOGRAMS[measure]
    histogram = HistogramMetricFamily(name, meaning, labels=["model"])
    for model in models:
        own = [count for count in counts if count.model == model and count.measure == measure]
        buckets = [
            (_label_of(bound), sum(count.jobs for count in own if float(count.label) <= bound))
            for bound in endings.BOUNDS
        ]
        histogram.add_metric([model], buckets, sum(count.seconds for count in own))
    return histogram


def _label_of(bound: float) -> str:
    return "+Inf" if bound == math.inf else str(float(bound))


@routes.get("/metrics", responses={200: {"description": "Metrics", "content": {"text/plain": {}}}})
def get_metrics() -> Response:
    """The queue, the workers, usage and how jobs ended, for Prometheus (admin)"""
    with farm().db.read() as tx:
        return Response(generate_latest(Scrape(tx)), content_type=CONTENT_TYPE_LATEST)
