"""Refuses, at submission, an input whose file is plainly of the wrong kind. A URL is left to the worker."""

from collections.abc import Sequence
from dataclasses import dataclass

from farm.server.db import ByIndex, Tx
from farm.server.jobs.submit import NewJob, blaming
from farm.server.storage import formats
from farm.spec.card import Card
from farm.spec.request import param_of
from farm.spec.values import refused

FORMATS_OF_FILES = ByIndex("SELECT id, format FROM files WHERE id = ANY(%(ids)s) AND format IS NOT NULL")
NEVER_TAKEN = {"empty": "It is empty", "text": "It is text"}


@dataclass(frozen=True)
class _File:
    id: str
    format: str


def check(tx: Tx, new_jobs: Sequence[NewJob], *, in_batch: bool) -> None:
    """Check the jobs' files. Call it once they are bound to their inputs, which shows that those are the account's."""
    sources = {source for job in new_jobs for source in job.bound.request.sources.values()}
    file_ids = [source for source in sources if source.startswith("file_")]
    if not file_ids:
        return
    format_of = {file.id: file.format for file in tx.all(_File, FORMATS_OF_FILES, ids=file_ids)}
    for index, job in enumerate(tx.paced(new_jobs)):
        with blaming(index, in_batch=in_batch):
            for name, source in job.bound.request.sources.items():
                if source in format_of:
                    _check_one(name, format_of[source], job.config.card)


def _check_one(name: str, file_format: str, card: Card | None) -> None:
    """Refuse a file that the input can't take. Until the model has a card, any kind of input is possible."""
    if card is None:
        if file_format in NEVER_TAKEN:
            raise refused(param_of(name), f"{NEVER_TAKEN[file_format]}. Send the file's own bytes.")
    elif not formats.takes(card, name, file_format):
        expected = formats.EXPECTED[formats.kind_of(name, card)]
        raise refused(param_of(name), f"{_describe(file_format)}. Give {expected}.")


def _describe(file_format: str) -> str:
    if file_format == "unknown":
        return "It is damaged, or of an unknown format"
    return NEVER_TAKEN.get(file_format, f"Its format is {file_format}")
