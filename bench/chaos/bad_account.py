"""An account that sends only bad jobs, at the highest priority that it may, and cancels what drags on."""

import random
import threading
from collections import Counter, defaultdict, deque
from itertools import chain, cycle

import numpy as np
import safetensors.numpy
from PIL import Image

from bench.chaos.testbed import MODEL
from farm import FarmError, InvalidRequest
from farm.spec import limits
from farm_worker.media.pictures import encode_picture
from tests.support.harness import Receiver

TURN_SECONDS = 2
"""It sends the next kind of bad job this often."""
PATIENCE_TURNS = 5
"""It cancels a job that hasn't ended this many turns later."""
COMMON_FIELDS = {"model": MODEL, "prompt": "a white square", "num_inference_steps": 2, "priority": 10}
COPIES = {"NaN latents": 3, "wrong-width embeds": 2}
"""Failures in a row could discredit a worker, and two alike could be stacked."""
LATENTS_SHAPE = (1, 8, 5, 8, 8)


class BadAccount:
    def __init__(self, testbed, stack, *, long_videos):
        self._client = testbed.new_account("bad")
        self._submitted = {}
        self._refused = []
        closing = threading.Event()
        silent_server = stack.enter_context(Receiver(lambda request: closing.wait()))
        stack.callback(closing.set)
        self._kinds = self._bad_requests(silent_server.url)
        if long_videos:
            self._kinds["an hour of video"] = {"seconds": limits.SECONDS}

    def _bad_requests(self, silent_url):
        upload = self._client.upload
        nans = safetensors.numpy.save({"latents": np.full(LATENTS_SHAPE, np.nan, np.float32)})
        embeds = upload(safetensors.numpy.save({"embeds": np.ones((1, 16, 7), np.float32)}))
        huge = encode_picture(Image.new("RGBA", (8000, 8000)), "png", compress_level=1)
        garbage = b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(100_000)
        return {
            "NaN latents": {"inputs": {"latents": upload(nans)}},
            "a URL that hangs": {"inputs": {"image": silent_url}},
            "flow_shift 0": {"params": {"flow_shift": 0}},
            "a huge PNG": {"inputs": {"image": upload(huge)}},
            "wrong-width embeds": {
                "prompt": None,
                "inputs": {"prompt_embeds": embeds, "negative_prompt_embeds": embeds},
            },
            "garbage": {"inputs": {"video": upload(garbage)}},
        }

    def send_until(self, stop: threading.Event):
        """Send each kind in turn, and in the end cancel what is left."""
        turns = deque()
        for kind in cycle(self._kinds):
            turns.append(self._send(kind))
            if len(turns) > PATIENCE_TURNS:
                for job in turns.popleft():
                    self._cancel_unless_done(job)
            if stop.wait(TURN_SECONDS):
                break
        for job in chain.from_iterable(turns):
            self._cancel_unless_done(job)

    def _send(self, kind):
        request = COMMON_FIELDS | self._kinds[kind]
        try:
            jobs = [self._client.submit(**request) for _ in range(COPIES.get(kind, 1))]
        except InvalidRequest:
            self._refused.append(kind)
            return []
        self._submitted |= {job.id: kind for job in jobs}
        return jobs

    def _cancel_unless_done(self, job):
        try:
            self._client.cancel(job)
        except FarmError:
            if not self._client.get(job).done:
                raise

    def endings(self):
        """For each kind, how many of its jobs ended in each way."""
        endings = defaultdict(Counter)
        for kind in self._refused:
            endings[kind]["refused"] += 1
        for job_id, kind in self._submitted.items():
            job = self._client.get(job_id)
            endings[kind][job.error.code if job.status == "failed" else job.status] += 1
        return {kind: dict(counts) for kind, counts in endings.items()}
