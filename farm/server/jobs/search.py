"""Finds an account's jobs by the words of their names and prompts."""

from farm.server.db import ByIndex, Tx
from farm.server.jobs import records
from farm.server.jobs.records import JobRecord, Selection

MOST_WORDS = 8
RECENT_JOBS = 2000
"""These are read one by one, which soon finds a page of a common word. The trigram index is for the rare ones."""
LAST_SEQ = 2**63 - 1

END_OF_RECENT = ByIndex("""
SELECT seq FROM job_texts WHERE account_id = %(account_id)s AND seq < %(before)s
ORDER BY seq DESC OFFSET %(recent)s - 1 LIMIT 1""")
AMONG_RECENT = """
SELECT job_id FROM (SELECT * FROM job_texts WHERE account_id = %(account_id)s AND seq < %(before)s
                    ORDER BY seq DESC LIMIT %(recent)s) t
WHERE {has_words} AND {is_selected} LIMIT %(limit)s"""
AMONG_ALL = """
WITH t AS MATERIALIZED (SELECT job_id, seq FROM job_texts
                        WHERE account_id = %(account_id)s AND seq < %(before)s AND {has_words})
SELECT job_id FROM (SELECT job_id FROM t ORDER BY seq DESC OFFSET 0) t WHERE {is_selected} LIMIT %(limit)s"""


def matching(tx: Tx, selection: Selection, text: str, limit: int, before: int | None) -> list[JobRecord]:
    """A page of the selected jobs that have every word of `text`, in any case and even within a word, newest first."""
    words = text.split()[:MOST_WORDS]
    if not words:
        return records.selected(tx, selection, limit, before)
    patterns = {f"word{number}": _pattern(word) for number, word in enumerate(words)}
    clauses = {
        "has_words": " AND ".join(f"words ~* %({name})s" for name in patterns),
        "is_selected": _is_selected(selection),
    }
    bounds = {"before": LAST_SEQ if before is None else before, "recent": RECENT_JOBS, "limit": limit}
    values = vars(selection) | patterns | bounds
    job_ids = tx.all(str, ByIndex(AMONG_RECENT.format(**clauses)), **values)
    if len(job_ids) < limit and (end_of_recent := tx.first(int, END_OF_RECENT, **values)):
        older = values | {"before": end_of_recent, "limit": limit - len(job_ids)}
        job_ids += tx.all(str, AMONG_ALL.format(**clauses), **older)
    return sorted(records.by_id(tx, set(job_ids)).values(), key=lambda record: record.seq, reverse=True)


def _is_selected(selection: Selection) -> str:
    wanted = [f"{column} = %({column})s" for column in ("status", "model", "batch_id") if getattr(selection, column)]
    return f"(SELECT {' AND '.join(wanted)} FROM jobs WHERE id = t.job_id)" if wanted else "true"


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
