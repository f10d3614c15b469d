"""Finds an account's jobs by the words of their names and prompts.

The newest jobs are read one by one, which soon fills a page with a common word. Older ones come from the index
`job_texts_by_gram`. It lists each job under every run of one to three characters in its text, under its model, and
under its account's range of `seq`. Asking for one range at a time, newest first, keeps the cost of a word that half of
all jobs have as low as that of a rare one.
"""

from itertools import product, zip_longest

from farm.server.db import ByIndex, Tx
from farm.server.jobs import records
from farm.server.jobs.records import JobRecord, Selection

MOST_WORDS = 8
MOST_GRAMS = 16
NEWEST_JOBS = 2000
"""How many are read before the index is asked."""
SAMPLED_JOBS = 200
"""How many are read to tell which words are rare."""
LAST_SEQ = 2**63 - 1

# These must agree with `grams_of` and `range_key`, which made the index.
RANGE_BITS = 14
CHARACTER_BITS = 21
FIRST_WIDE = "\u2e80"
"""From here on, as in Chinese, two characters are as rare as three letters, so runs of three aren't indexed."""
INDEXED = "(grams_of(words) || ARRAY[range_key(account_id, seq), model_key(model)])"

UNFILTERED = "SELECT job_id, seq, words FROM job_texts WHERE account_id = %(account_id)s"
FILTERED = """
SELECT id AS job_id, seq, (SELECT words FROM job_texts WHERE account_id = %(account_id)s AND seq = jobs.seq) AS words
FROM jobs WHERE {filters}"""
END_OF_NEWEST = "SELECT seq FROM ({jobs} AND seq < %(before)s ORDER BY seq DESC OFFSET %(newest)s - 1 LIMIT 1) t"
AMONG_NEWEST = """
SELECT job_id FROM ({jobs} AND seq < %(before)s ORDER BY seq DESC LIMIT %(newest)s) t
WHERE {has_words} LIMIT %(limit)s"""
RAREST_FIRST = """
WITH sample AS MATERIALIZED (
    SELECT words FROM job_texts WHERE account_id = %(account_id)s AND seq < %(before)s
    ORDER BY seq DESC LIMIT %(sampled)s)
SELECT word FROM unnest(%(words)s::text[], %(patterns)s::text[]) wanted (word, pattern)
ORDER BY (SELECT count(*) FROM sample WHERE words ~* pattern), length(word) DESC"""
# `tops` has the newest selected job of each range. Each `OFFSET 0` keeps a costly test out of the step before it.
# The range must be the first condition, or the index would match the others beyond the range's end.
BY_GRAMS = f"""
WITH RECURSIVE tops (top) AS (
    SELECT (SELECT seq FROM ({{jobs}} AND seq < %(before)s ORDER BY seq DESC LIMIT 1) t)
    UNION ALL
    SELECT (SELECT seq FROM ({{jobs}} AND seq < top >> {RANGE_BITS} << {RANGE_BITS} ORDER BY seq DESC LIMIT 1) t)
    FROM tops WHERE top IS NOT NULL)
SELECT job_id FROM (
    SELECT job_id FROM tops, LATERAL (
        SELECT job_id, words FROM job_texts
        WHERE {INDEXED} && ARRAY[range_key(%(account_id)s, top)] AND {{has_keys}} AND seq + 0 <= top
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
    values = vars(selection) | patterns | {"newest": NEWEST_JOBS}
    clauses = _filter_clauses(selection) | {"has_words": " AND ".join(f"words ~* %({name})s" for name in patterns)}
    job_ids = tx.all(str, ByIndex(AMONG_NEWEST.format(**clauses)), **values, before=before, limit=limit)
    if len(job_ids) == limit:
        return job_ids
    end = tx.first(int, ByIndex(END_OF_NEWEST.format(**clauses)), **values, before=before)
    if end is None:
        return job_ids

    rarest_first = _by_rarity(tx, selection.account_id, words, end)
    grams = {f"gram{number}": _keys(gram) for number, gram in enumerate(_grams(rarest_first))}
    keys = [f"%({name})s::bigint[]" for name in grams]
    if selection.model:
        keys.insert(0, "ARRAY[model_key(%(model)s)]")
    by_grams = BY_GRAMS.format(**clauses, has_keys=" AND ".join(f"{INDEXED} && {key}" for key in keys))
    return job_ids + tx.all(str, ByIndex(by_grams), **values, **grams, before=end, limit=limit - len(job_ids))


def _by_rarity(tx: Tx, account_id: int, words: list[str], before: int) -> list[str]:
    """The words, with the rarest first. Of those that are as rare in the sample, the longest are."""
    if len(words) == 1:
        return words
    wanted = {"words": words, "patterns": [_pattern(word) for word in words]}
    return tx.all(str, ByIndex(RAREST_FIRST), **wanted, account_id=account_id, before=before, sampled=SAMPLED_JOBS)


def _filter_clauses(selection: Selection) -> dict[str, str]:
    """`+ 0` keeps the planner to a batch's index."""
    wanted = [f"{column} = %({column})s" for column in ("status", "model", "batch_id") if getattr(selection, column)]
    account = "account_id + 0" if selection.batch_id else "account_id"
    filters = " AND ".join([f"{account} = %(account_id)s", *wanted])
    return {"filters": filters, "jobs": FILTERED.format(filters=filters) if wanted else UNFILTERED}


def _grams(rarest_first: list[str]) -> list[str]:
    """Indexed runs that a text must have if it has the words.

    The index tries them in order, so those that rule out most come first: one of each word in turn.
    """
    in_turns = zip_longest(*map(_runs_of, rarest_first))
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
