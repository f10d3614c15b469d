"""Finds an account's jobs by the words of their names and prompts.

Reading the newest jobs one by one soon fills a page with a common word. The trigram index is for the rare ones.
"""

import re

from farm.server.db import ByIndex, Tx
from farm.server.jobs import records
from farm.server.jobs.records import JobRecord, Selection

MOST_WORDS = 8
STRETCH_JOBS = 2000
"""How many are read at a time."""
COMMON_MATCHES = 8
"""With this many in a stretch, reading another is quicker than fetching every match from the index."""
LAST_SEQ = 2**63 - 1
TRIGRAM = re.compile(r"[A-Za-z0-9]{3}")
"""A database in the C locale indexes no other letters."""

UNFILTERED = "SELECT job_id, seq, words FROM job_texts WHERE account_id = %(account_id)s"
FILTERED = """SELECT id AS job_id, seq, (SELECT words FROM job_texts WHERE job_id = id) AS words
              FROM jobs WHERE {filters}"""
END_OF_STRETCH = "SELECT seq FROM ({jobs} AND seq < %(before)s ORDER BY seq DESC OFFSET %(stretch)s - 1 LIMIT 1) t"
IN_STRETCH = """
SELECT job_id FROM ({jobs} AND seq < %(before)s ORDER BY seq DESC LIMIT %(stretch)s) t
WHERE {has_words} LIMIT %(limit)s"""
BY_TRIGRAMS = """
WITH found AS MATERIALIZED (SELECT job_id, seq FROM job_texts
                            WHERE account_id = %(account_id)s AND seq < %(before)s AND {has_words})
SELECT job_id FROM (SELECT job_id FROM found ORDER BY seq DESC OFFSET 0) t
WHERE (SELECT {filters} FROM jobs WHERE id = t.job_id) LIMIT %(limit)s"""


def matching(tx: Tx, selection: Selection, text: str, limit: int, before: int | None) -> list[JobRecord]:
    """A page of the selected jobs that have every word of `text`, in any case and even within a word, newest first."""
    words = text.split()[:MOST_WORDS]
    if not words:
        return records.selected(tx, selection, limit, before)
    job_ids = _find(tx, selection, words, limit, LAST_SEQ if before is None else before)
    return sorted(records.by_id(tx, set(job_ids)).values(), key=lambda record: record.seq, reverse=True)


def _find(tx: Tx, selection: Selection, words: list[str], limit: int, before: int) -> list[str]:
    clauses = _clauses(selection, words)
    patterns = {f"word{number}": _pattern(word) for number, word in enumerate(words)}
    values = vars(selection) | patterns | {"stretch": STRETCH_JOBS}
    job_ids: list[str] = []
    while True:
        found = tx.all(str, ByIndex(IN_STRETCH.format(**clauses)), **values, before=before, limit=limit - len(job_ids))
        job_ids += found
        if len(job_ids) == limit:
            return job_ids
        end = tx.first(int, ByIndex(END_OF_STRETCH.format(**clauses)), **values, before=before)
        if end is None:
            return job_ids
        before = end
        if len(found) < COMMON_MATCHES and not selection.batch_id:  # a batch is a few stretches at most
            rest = tx.all(str, BY_TRIGRAMS.format(**clauses), **values, before=before, limit=limit - len(job_ids))
            return job_ids + rest


def _clauses(selection: Selection, words: list[str]) -> dict[str, str]:
    """`+ 0` and `|| ''` keep the planner off an index that it would have to read whole."""
    wanted = [f"{column} = %({column})s" for column in ("status", "model", "batch_id") if getattr(selection, column)]
    account = "account_id + 0" if selection.batch_id else "account_id"
    filters = " AND ".join([f"{account} = %(account_id)s", *wanted])
    columns = ["words" if TRIGRAM.search(word) else "words || ''" for word in words]
    return {
        "filters": filters,
        "jobs": FILTERED.format(filters=filters) if wanted else UNFILTERED,
        "has_words": " AND ".join(f"{column} ~* %(word{number})s" for number, column in enumerate(columns)),
    }


def _pattern(word: str) -> str:
    """A regular expression for a word as it stands. A database in the C locale knows the cases only of ASCII."""
    pieces = []
    for character in word:
        if character.isascii():
            pieces.append(character if character.isalnum() else f"\\{character}")
        else:
            cases = {case for case in (character, character.lower(), character.upper()) if len(case) == 1}
            pieces.append(f"[{''.join(sorted(cases))}]")
    return "".join(pieces)
