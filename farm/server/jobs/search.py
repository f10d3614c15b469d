"""Finds an account's jobs by the words of their names and prompts.

The newest jobs are read one by one, which soon fills a page with a common word. Older ones come from the index
`job_texts_by_gram`, which lists each job under every run of one to three characters in its text, and under its shelf:
its account and its era. An era is a range of `seq`. Asking for one era at a time, newest first, keeps the cost of a
word that half of all jobs have as low as that of a rare one.
"""

from itertools import product, zip_longest

from farm.server.db import ByIndex, Tx
from farm.server.jobs import records
from farm.server.jobs.records import JobRecord, Selection

MOST_WORDS = 8
MOST_GRAMS = 16
NEWEST_JOBS = 2000
"""How many are read before the index is asked."""
LAST_SEQ = 2**63 - 1

# These must agree with `grams_of` and `shelf_of`, which made the index.
ERA_BITS = 14
CHARACTER_BITS = 21
FIRST_WIDE = "\u2e80"
"""From here on, as in Chinese, two characters are as rare as three letters, so runs of three aren't indexed."""
INDEXED = "(grams_of(words) || shelf_of(account_id, seq))"

UNFILTERED = "SELECT job_id, seq, words FROM job_texts WHERE account_id = %(account_id)s"
FILTERED = """SELECT id AS job_id, seq, (SELECT words FROM job_texts WHERE job_id = id) AS words
              FROM jobs WHERE {filters}"""
END_OF_NEWEST = "SELECT seq FROM ({jobs} AND seq < %(before)s ORDER BY seq DESC OFFSET %(newest)s - 1 LIMIT 1) t"
AMONG_NEWEST = """
SELECT job_id FROM ({jobs} AND seq < %(before)s ORDER BY seq DESC LIMIT %(newest)s) t
WHERE {has_words} LIMIT %(limit)s"""
# `tops` has the newest selected job of each era. Each `OFFSET 0` keeps a costly test out of the step before it.
# The shelf must be the first condition, or the index would match the others beyond the era's end.
BY_GRAMS = f"""
WITH RECURSIVE tops (top) AS (
    SELECT (SELECT seq FROM ({{jobs}} AND seq < %(before)s ORDER BY seq DESC LIMIT 1) t)
    UNION ALL
    SELECT (SELECT seq FROM ({{jobs}} AND seq < top >> {ERA_BITS} << {ERA_BITS} ORDER BY seq DESC LIMIT 1) t)
    FROM tops WHERE top IS NOT NULL)
SELECT job_id FROM (
    SELECT job_id FROM tops, LATERAL (
        SELECT job_id, words FROM job_texts
        WHERE {INDEXED} && ARRAY[shelf_of(%(account_id)s, top)] AND {{has_grams}} AND seq + 0 <= top
        ORDER BY seq + 0 DESC OFFSET 0) candidates
    WHERE top IS NOT NULL AND {{has_words}} OFFSET 0) found
WHERE (SELECT {{filters}} FROM jobs WHERE id = found.job_id) LIMIT %(limit)s"""


def matching(tx: Tx, selection: Selection, text: str, limit: int, before: int | None) -> list[JobRecord]:
    """A page of the selected jobs that have every word of `text`, in any case and even within a word, newest first."""
    words = text.split()[:MOST_WORDS]
    if not words:
        return records.selected(tx, selection, limit, before)
    job_ids = _find(tx, selection, words, limit, LAST_SEQ if before is None else before)
    return sorted(records.by_id(tx, set(job_ids)).values(), key=lambda record: record.seq, reverse=True)


def _find(tx: Tx, selection: Selection, words: list[str], limit: int, before: int) -> list[str]:
    patterns = {f"word{number}": _pattern(word) for number, word in enumerate(words)}
    grams = {f"gram{number}": _keys(gram) for number, gram in enumerate(_grams(words))}
    values = vars(selection) | patterns | grams | {"newest": NEWEST_JOBS}
    clauses = _filter_clauses(selection) | {
        "has_words": " AND ".join(f"words ~* %({name})s" for name in patterns),
        "has_grams": " AND ".join(f"{INDEXED} && %({name})s::bigint[]" for name in grams),
    }
    job_ids = tx.all(str, ByIndex(AMONG_NEWEST.format(**clauses)), **values, before=before, limit=limit)
    if len(job_ids) == limit:
        return job_ids
    end = tx.first(int, ByIndex(END_OF_NEWEST.format(**clauses)), **values, before=before)
    if end is None:
        return job_ids
    return job_ids + tx.all(str, ByIndex(BY_GRAMS.format(**clauses)), **values, before=end, limit=limit - len(job_ids))


def _filter_clauses(selection: Selection) -> dict[str, str]:
    """`+ 0` keeps the planner to a batch's index."""
    wanted = [f"{column} = %({column})s" for column in ("status", "model", "batch_id") if getattr(selection, column)]
    account = "account_id + 0" if selection.batch_id else "account_id"
    filters = " AND ".join([f"{account} = %(account_id)s", *wanted])
    return {"filters": filters, "jobs": FILTERED.format(filters=filters) if wanted else UNFILTERED}


def _grams(words: list[str]) -> list[str]:
    """Indexed runs that a text must have if it has the words.

    The index tries them in order, so those that rule out most come first: one of each word, from the longest down.
    """
    in_turns = zip_longest(*map(_runs_of, sorted(words, key=len, reverse=True)))
    distinct = dict.fromkeys(run for turn in in_turns for run in turn if run)
    return list(distinct)[:MOST_GRAMS]


def _runs_of(word: str) -> list[str]:
    """Those that don't overlap come first."""
    length = min(len(word), 3 if max(word) < FIRST_WIDE else 2)
    starts = sorted(range(len(word) - length + 1), key=lambda start: start % length)
    return [word[start : start + length] for start in starts]


def _keys(gram: str) -> list[int]:
    """The index's key for each way to write the run. It has only ASCII in lower case, so that no locale matters."""
    spellings = product(*([case.lower() if case.isascii() else case for case in _cases(each)] for each in gram))
    return sorted(
        {sum(ord(each) << CHARACTER_BITS * place for place, each in enumerate(spelling)) for spelling in spellings}
    )


def _pattern(word: str) -> str:
    """A regular expression for a word as it stands. A database in the C locale knows the cases only of ASCII."""
    pieces = []
    for character in word:
        if character.isascii():
            pieces.append(character if character.isalnum() else f"\\{character}")
        else:
            pieces.append(f"[{''.join(_cases(character))}]")
    return "".join(pieces)


def _cases(character: str) -> list[str]:
    return sorted({case for case in (character, character.lower(), character.upper()) if len(case) == 1})
