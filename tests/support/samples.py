"""Models and jobs of every kind that a page must show, made with no engine."""

import io
import wave

from PIL import Image

from farm.models import presets
from farm.server.jobs import artifacts, transitions
from farm.server.jobs.lease import Lease
from farm.server.models import registry
from farm.spec.card import NewModel, Parameter, Sound
from farm.spec.filters import filter_card
from farm.spec.job import FILE_TYPES, Metrics
from tests.support.fake_worker import FakeWorker

DEMO = presets.demo_card()
STILL = {"motion": None, "sizes": None, "inputs": [], "input_sets": [], "input_needs": {}}
CARDS = {
    "canvas": STILL
    | {
        "kind": "image",
        "inputs": ["image", "mask_image"],
        "input_kinds": {"image": "image", "mask_image": "mask"},
        "loras": "single",
        "schedulers": ["euler", "unipc"],
        "outputs_latents": True,
        "parameters": {name: value for name, value in DEMO.parameters.items() if name != "num_frames"}
        | {
            "eta": Parameter(types=["number"], default=0.0),
            "prompt_2": Parameter(types=["string"], default=None),
            "sigmas": Parameter(types=["array"], default=None),
            "use_karras": Parameter(types=["boolean"], default=False),
        },
    },
    "lens": dict(filter_card("1", "upscaler", scale=2)),
    "choir": STILL
    | {
        "kind": "audio",
        "loras": "none",
        "sound": Sound(sample_rate=8000, seconds=1, most_seconds=10),
        "parameters": {"prompt": DEMO.parameters["prompt"]},
    },
}


def picture():
    bands = [Image.linear_gradient("L"), Image.radial_gradient("L"), Image.linear_gradient("L").rotate(90)]
    content = io.BytesIO()
    Image.merge("RGB", bands).save(content, "png")
    return content.getvalue()


def silence():
    content = io.BytesIO()
    with wave.open(content, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16000))
    return content.getvalue()


class SampleWorker(FakeWorker):
    """A fake worker whose outputs are real files."""

    def add_models(self):
        for name, differences in CARDS.items():
            self.do(registry.add, NewModel(name=name, source=f"/models/{name}"))
            self.do(registry.publish_card, self.do(registry.get, name), DEMO.model_copy(update=differences))

    def begin(self, **fields):
        (job,) = self.do(transitions.start, [self.submit(**fields)], "fake", 3600)
        return Lease(job.id, job.attempt)

    def store(self, lease, role, content, kind, part=0, **facts):
        facts |= {"content_type": FILE_TYPES[kind][1], "bytes": len(content), "sha256": "0" * 64}
        stored = self.upload(lease, role, part, facts)
        self.bucket.upload(stored.key, io.BytesIO(content), facts["content_type"])
        return stored

    def finished(self, model, kind, content, n=1, **facts):
        lease = self.begin(model=model, format=kind, n=n)
        files = [self.store(lease, "output", content, kind, part, **facts) for part in range(n)]
        if model == "demo":
            files.append(self.store(lease, "poster", picture(), "png"))
        self.do(transitions.succeed, lease, files, Metrics())
        return lease.job_id

    def preview(self, lease):
        self.do(artifacts.add, lease.job_id, [self.store(lease, "preview", picture(), "png")])
