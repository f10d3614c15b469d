"""Searching finds exactly the jobs that a plain reading of their names and prompts would."""

import random

from farm.server.jobs import search
from farm.server.jobs.records import Selection
from tests.support.command import said
from tests.support.fake_worker import FakeWorker

WORDS = ["Fox", "foxes", "100%", "a_b", "axb", "(c++)", "back\\slash", "ÉTÉ", "été", "Лиса", "狐狸", "it's", "[x]", "."]
WORDS += ["雪の中の狐です", "🦊", "a🦊b", "여우", "ثعلب", "\x01", "x", "Supercalifragilisticexpialidocious"]
SKIP_SEQS = "SELECT setval(id, nextval(id) + %(count)s) FROM pg_get_serial_sequence('jobs', 'seq') id"


def test_every_page_has_the_jobs_with_all_the_words(api_only, monkeypatch):
    monkeypatch.setattr(search, "NEWEST_JOBS", 3)
    chance = random.Random(0)
    requests = [{"prompt": " ".join(chance.sample(WORDS, 3)), "name": chance.choice(WORDS)} for _ in range(40)]
    for request in requests[::4]:
        request["model"] = "sdxl"
    jobs = []
    for start in range(0, len(requests), 10):  # each ten in a range of their own, with an empty one between
        jobs += api_only.client.submit_batch(requests[start : start + 10]).jobs
        FakeWorker(api_only).account("neighbour").submit(name=" ".join(WORDS))
        api_only.sql(SKIP_SEQS, count=2 << search.RANGE_BITS)
    canceled = {api_only.client.cancel(job).id for job in jobs[::3]}
    of_sdxl = {job.id for job in jobs if job.model == "sdxl"}
    account_id = FakeWorker(api_only).caller.account_id

    def found(text, **filters):
        ids, before = [], None
        with api_only.db.read() as tx:
            while page := search.matching(tx, Selection(account_id, **filters), text, 4, before):
                ids += [record.id for record in page]
                before = page[-1].seq
        return ids

    for text in [*WORDS, "ox", "fOX été", "лиса", "狐", "%", "_", "absent", " ", "中の狐", "狸狐", "🐺", "É", "x ."]:
        texts = {job.id: f"{job.request['name']} {job.request['prompt']}".lower() for job in reversed(jobs)}
        expected = [job_id for job_id, words in texts.items() if all(word in words for word in text.lower().split())]
        assert found(text) == expected, text
        assert found(text, status="canceled") == [job_id for job_id in expected if job_id in canceled], text
        assert found(text, model="sdxl") == [job_id for job_id in expected if job_id in of_sdxl], text


def test_scenes_are_searched_and_other_accounts_jobs_are_not(api_only):
    FakeWorker(api_only).account("neighbour").submit(name="otter")
    story = api_only.client.submit(scenes=[{"prompt": "red", "seconds": 1}, {"prompt": "an otter", "seconds": 1}])
    assert [job["id"] for job in said(api_only, "jobs", "list", "--search", "OTTER")] == [story.id]
    api_only.client.delete(story)
    assert api_only.sql("SELECT words FROM job_texts") == [{"words": "otter red"}]
