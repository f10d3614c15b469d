"""Batches as their list shows them."""

from datetime import datetime

from farm.spec.job import BatchSummary
from farm.spec.values import Value


class ListedBatch(BatchSummary):
    created_at: datetime


class BatchPage(Value):
    data: list[ListedBatch]
    has_more: bool
    last_id: str | None
