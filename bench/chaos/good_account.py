"""The account whose jobs must come to no harm: what it asks for, and what it should get."""

import hashlib
import time
from collections import defaultdict
from dataclasses import dataclass, field

import httpx2
from PIL import Image
from standardwebhooks import Webhook

from bench.chaos.testbed import MODEL
from farm_worker.media.pictures import encode_picture

COLOURS = ["red", "blue"]
COMMON_FIELDS = {
    "model": MODEL,
    "quality": "exact",
    "format": "frames",
    "num_inference_steps": 2,
    "width": 64,
    "height": 64,
}
"""Small, so that the jobs need less than their account's fair share: one worker of the two."""


@dataclass(frozen=True)
class Kind:
    share: int
    """Of a hundred jobs."""
    fields: dict = field(default_factory=dict)


KINDS = {
    "short": Kind(84),
    "journalled": Kind(1, {"num_inference_steps": 50}),
    "long": Kind(3, {"seconds": 7}),
    "long and journalled": Kind(0, {"seconds": 6, "num_inference_steps": 24}),
    "several": Kind(2, {"n": 2}),
    "from a file": Kind(5),
    "a stage": Kind(5),
}


@dataclass(frozen=True)
class Order:
    kind: str
    colour: str


@dataclass(frozen=True)
class Accepted:
    order: Order
    wanted_at: float
    """When the account first tried to submit it, by the clock that the farm's times use."""


def digests(job):
    return [hashlib.sha256(httpx2.get(output.url).raise_for_status().content).hexdigest() for output in job.outputs]


class GoodAccount:
    def __init__(self, testbed):
        self.client = testbed.new_account("good")
        self.accepted = {}
        self.undisturbed = {}
        """For each order, the digests of its outputs when nothing goes wrong."""
        self.final_webhooks = defaultdict(list)
        """For each job, the id of each delivery whose signature was right."""
        self._receiver = testbed.receiver
        self._receiver.answer = self._verify_webhook
        self._webhook = Webhook(self.client.request("GET", "/v1/webhooks/secret")["secret"])
        still = Image.effect_mandelbrot((128, 128), (-2, -1, 1, 1), 20)
        self._still = self.client.upload(encode_picture(still, "png"))

    def render_undisturbed(self, orders):
        orders = list(dict.fromkeys(orders))
        jobs = self.client.generate_batch(map(self._request, orders))
        for order, job in zip(orders, jobs, strict=True):
            assert job.status == "succeeded", job.error
            self.undisturbed[order] = digests(job)

    def submit(self, order):
        wanted_at = time.time()
        job = self.client.submit(**self._request(order), webhook={"url": self._receiver.url})
        self.accepted[job.id] = Accepted(order, wanted_at)

    def _request(self, order):
        """A stage's source is submitted here, and has no webhook."""
        request = {"prompt": f"a {order.colour} circle moving left", "seed": COLOURS.index(order.colour)}
        request |= COMMON_FIELDS | KINDS[order.kind].fields
        if order.kind == "from a file":
            request["inputs"] = {"image": self._still}
        if order.kind == "a stage":
            source = self.client.submit(**request | {"format": "mov"})
            request["inputs"] = {"video": source.id}
        return request

    def _verify_webhook(self, post):
        """On arrival, since a signature is good for five minutes."""
        event = self._webhook.verify(post.body, dict(post.headers))
        self.final_webhooks[event["data"]["id"]].append(post.headers["webhook-id"])
