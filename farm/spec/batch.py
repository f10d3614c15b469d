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

    def requests(self) -> list[JobRequest]:
        if not self.webhook or not (events := [event for event in self.webhook.events if event != "batch.finished"]):
            return self.jobs
        shared = {"webhook": Webhook(url=self.webhook.url, events=events)}
        return [job if job.webhook else job.model_copy(update=shared) for job in self.jobs]
