"""Searching a long history, what indexing costs a submission, and a large batch's zip.

./run python -m bench.finding
"""

import io
import itertools
import random
import string
import tempfile
import threading
import zipfile
from functools import partial
from pathlib import Path

from bench.command_line import read_options
from bench.timing import median_ms, sample, say, seconds_of
from tests.support.fake_worker import FakeWorker
from tests.support.harness import Servers, Site

VOCABULARY = 20_000
WORDS_IN_A_PROMPT = 12
JOBS_AT_ONCE = 50_000
OUTPUT_BYTES = 10**8
COPIES = """
INSERT INTO jobs (id, account_id, model, shape, request, priority, status, finished_at)
SELECT 'job_' || md5(random()::text), account_id,
       CASE WHEN ascii(right(prompt, 1)) > 127 THEN 'sdxl' ELSE model END, shape,
       replace(request::text, 'PROMPT', prompt)::json, 0, 'canceled', now()
FROM jobs, unnest(%(prompts)s::text[]) prompt WHERE id = %(like)s"""


class Prompts:
    """Made-up words, whose frequencies fall with their rank as a language's do."""

    def __init__(self, letters=string.ascii_lowercase, word_length=6, space=" "):
        self._chance = random.Random(0)
        self._space = space
        self.words = ["".join(self._chance.choices(letters, k=word_length)) for _ in range(VOCABULARY)]
        self._weights = list(itertools.accumulate(1 / rank for rank in range(1, VOCABULARY + 1)))

    def make(self, count, words=WORDS_IN_A_PROMPT):
        choose = partial(self._chance.choices, self.words, cum_weights=self._weights, k=words)
        return [self._space.join(choose()) for _ in range(count)]


LATIN = Prompts()
RUSSIAN = Prompts(list(map(chr, range(0x430, 0x450))))
CHINESE = Prompts(list(map(chr, range(0x4E00, 0x5A00))), word_length=2, space="")


def time_submitting(site):
    for state in ("DISABLE", "ENABLE"):
        with site.db.begin() as tx:
            tx.run(f"ALTER TABLE jobs {state} TRIGGER index_new")
        seconds = seconds_of(site.client.submit_batch, [{"prompt": prompt} for prompt in LATIN.make(5000)])
        one = median_ms(sample(lambda: seconds_of(site.client.submit, LATIN.make(1)[0]), 101))
        say(f"Indexing {state.lower()}d: a batch of 5,000 takes {seconds:.2f} s, and one job {one:.2f} ms.")
    site.sql("DELETE FROM jobs RETURNING id")


def add_history(site, *, is_old):
    """Add jobs, of which a tenth are Russian and a tenth Chinese, both for `sdxl`. Old ones say "vintage"."""
    tenth = JOBS_AT_ONCE // 10
    prompts = LATIN.make(8 * tenth) + RUSSIAN.make(tenth) + CHINESE.make(tenth)
    random.Random(0).shuffle(prompts)
    if is_old:
        prompts = [f"vintage {prompt}" for prompt in prompts]
    like = site.client.submit("PROMPT").id
    with site.db.begin(long=True) as tx:
        tx.run(COPIES, like=like, prompts=prompts)
    site.client.delete(like)


def time_searching(site):
    searches = {f"the word of rank {rank:,}": LATIN.words[rank - 1] for rank in (1, 100, 200, 1000, 20_000)}
    searches |= {
        "two words": " ".join(LATIN.words[50:52]),
        "four common words and a rare one": " ".join([*LATIN.words[:4], LATIN.words[300]]),
        "the eight commonest words": " ".join(LATIN.words[:8]),
        "eight common letters and digits": "a e i o u s t 7",
        "an absent word": "absent",
        "a word that only the older half has": "vintage",
        "two common words that no job has together": f"{LATIN.words[0]} {RUSSIAN.words[0]}",
        "one common letter": "e",
        "one absent digit": "7",
        "an absent pair of characters": "e7",
        "absent punctuation": "?!",
        "an absent emoji": "🦊",
        "a rare Chinese word": CHINESE.words[-1],
        "an absent Chinese word": "狐狸",
        "an absent word of common Chinese characters": CHINESE.words[0][0] + CHINESE.words[1][1],
        "a rare Russian word, in capitals": RUSSIAN.words[-1].upper(),
        "an absent Russian word": "лисица",
    }
    queries = {label: {"q": text} for label, text in searches.items()}
    queries["the word of rank 200, by status"] = {"q": LATIN.words[199], "status": "canceled"}
    queries["an absent word, by status"] = {"q": "absent", "status": "canceled"}
    queries["a common word, by a rare status"] = {"q": LATIN.words[0], "status": "failed"}
    queries["a common word, by a model whose jobs lack it"] = {"q": LATIN.words[0], "model": "sdxl"}
    jobs = site.sql("SELECT count(*) FROM job_texts")[0]["count"]
    for label, query in queries.items():
        search = partial(site.http.get, "/v1/jobs", params=query)
        seconds = sample(partial(seconds_of, search), 15, within_seconds=3)
        say(f"Searching {jobs:,} jobs for {label}: {median_ms(seconds):.0f} ms, {len(search().json()['data'])} shown.")
    scrapes = sample(partial(seconds_of, site.http.get, "/metrics"), 15)
    say(f"/metrics takes {median_ms(scrapes):.1f} ms.")


def time_zipping(site, gigabytes):
    """Every job has the same object as its output, which spares the disk."""
    batch = site.client.submit_batch([{"prompt": "red", "name": "shot"}] * (gigabytes * 10**9 // OUTPUT_BYTES))
    worker = FakeWorker(site)
    keys = [worker.finish() for _ in batch.jobs]
    worker.bucket.upload(keys[0], io.BytesIO(bytes(OUTPUT_BYTES)))
    site.sql("UPDATE artifacts SET key = %(key)s WHERE role = 'output' RETURNING key", key=keys[0])
    [api] = site.process("api").children()
    sizes = [api.memory_info().rss]
    waits = []
    with tempfile.TemporaryFile() as file:
        download = threading.Thread(target=_save_sparsely, args=(site, batch.id, file))
        download.start()
        while download.is_alive():
            waits.append(seconds_of(site.http.get, f"/v1/jobs/{batch.jobs[0].id}"))
            sizes.append(api.memory_info().rss)
            download.join(0.05)
        members = zipfile.ZipFile(file).infolist()
    say(
        f"Zipped {sum(each.file_size for each in members) / 1e9:g} GB under {len({m.filename for m in members})} names."
    )
    say(f"The API grew by {(max(sizes) - sizes[0]) / 1e6:.0f} MB.")
    say(f"Meanwhile a job was read in {median_ms(waits):.0f} ms, and {1000 * max(waits):.0f} ms at worst.")


def _save_sparsely(site, batch_id, file):
    with site.http.stream("GET", f"/v1/batches/{batch_id}/content") as reply:
        for chunk in reply.iter_raw():
            if chunk == bytes(len(chunk)):
                file.seek(len(chunk), io.SEEK_CUR)
            else:
                file.write(chunk)


def main():
    options = read_options(__doc__, jobs=1_000_000, gigabytes=10)
    with tempfile.TemporaryDirectory() as folder, Servers(Path(folder) / "servers") as servers, Site(servers) as site:
        site.start("api")
        if options.gigabytes:
            time_zipping(site, options.gigabytes)
        if options.jobs:
            time_submitting(site)
            for done in range(0, options.jobs, JOBS_AT_ONCE):
                add_history(site, is_old=done < options.jobs / 2)
            with site.db.begin(long=True) as tx:
                tx.run("ANALYZE")
            time_searching(site)


if __name__ == "__main__":
    main()
