"""A batch as it is submitted, with a webhook of its own."""

from typing import Literal

from pydantic import Field, HttpUrl

from farm.spec.request import BatchRequest, Event, JobRequest, Webhook
from farm.spec.values import Input


class BatchWebhook(Input):
    url: HttpUrl
    events: list[Literal["batch.finished", Event]] = Field(
        default=["batch.finished"],
        min_length=1,
        max_length=20,
        description="Job events apply to each job that has no webhook of its own.",
    )


class NewBatch(BatchRequest):
    webhook: BatchWebhook | None = None

    @property
    def finished_url(self) -> str | None:
        """Where to send `batch.finished`, if anywhere."""
        if self.webhook and "batch.finished" in self.webhook.events:
            return str(self.webhook.url)
        return None

    def requests(self) -> list[JobRequest]:
        """Its jobs, with the batch's webhook on each that has none of its own."""
        if self.webhook is None:
            return self.jobs
        job_events = [event for event in self.webhook.events if event != "batch.finished"]
        if not job_events:
            return self.jobs
        shared = {"webhook": Webhook(url=self.webhook.url, events=job_events)}
        return [job if job.webhook else job.model_copy(update=shared) for job in self.jobs]
