"""Features that make or change jobs, and move files."""

import base64
import hashlib
import os
from functools import partial

from bench.interfaces import history, sample_files
from bench.interfaces.feature import Feature
from bench.interfaces.history import QUEUED_JOBS
from bench.interfaces.interfaces import PROMPT, upload
from bench.interfaces.sample_files import MIB
from farm.spec.weights import PIECE_BYTES
from tests.support.small_files import PNG

FORM = {"model": "demo", "prompt": PROMPT}


def changes(farm):
    def cancelled_job():
        return farm.client.cancel(farm.queued_job()).id

    yield submit(farm, "Submit")
    yield _change_job(farm, "cancel", "POST", "/v1/jobs/{}/cancel", prepare=farm.queued_job)
    yield _change_job(farm, "retry", "POST", "/v1/jobs/{}/retry", prepare=cancelled_job)
    yield _change_job(farm, "delete", "DELETE", "/v1/jobs/{}", prepare=farm.queued_job)


def submit(farm, name):
    return Feature(
        name,
        QUEUED_JOBS * farm.scale,
        "queued",
        http=lambda _: farm.http("/v1/jobs", json={"prompt": PROMPT}),
        client=lambda _: farm.client.submit(PROMPT),
        cli=lambda _: farm.cli("render", PROMPT, "--no-wait"),
        dashboard=lambda _: farm.dashboard("/jobs", data=FORM),
    )


def _change_job(farm, action, method, path, prepare):
    return Feature(
        action.capitalize(),
        QUEUED_JOBS * farm.scale,
        "queued",
        http=lambda job_id: farm.http(path.format(job_id), method),
        client=getattr(farm.client, action),
        cli=partial(farm.cli, "jobs", action),
        dashboard=lambda job_id: farm.dashboard(path.format(job_id), method),
        prepare=prepare,
    )


def transfers(farm):
    yield from _submit_with_input(farm, mebibytes=2 * farm.scale)
    yield _download(farm, mebibytes=10 * farm.scale)
    yield from _add_lora(farm, mebibytes=20 * farm.scale)


def _submit_with_input(farm, mebibytes):
    content = PNG + os.urandom(mebibytes * MIB)
    path = farm.write("input.bin", content)
    data_url = f"data:;base64,{base64.b64encode(content).decode()}"

    def post_job(image):
        farm.http("/v1/jobs", json={"prompt": PROMPT, "inputs": {"image": image}})

    yield Feature(
        "Submit with an upload",
        mebibytes,
        "MiB",
        http=lambda _: post_job(upload(farm.http, content)),
        client=lambda _: farm.client.submit(PROMPT, inputs={"image": path}),
        cli=lambda _: farm.cli("render", PROMPT, "--image", path, "--no-wait"),
        dashboard=lambda _: farm.dashboard("/jobs", data=FORM | {"inputs[image]": upload(farm.dashboard, content)}),
    )
    yield Feature(
        "Submit with a data URL",
        mebibytes,
        "MiB",
        http=lambda _: post_job(data_url),
        client=lambda _: farm.client.submit(PROMPT, inputs={"image": data_url}),
    )
    yield Feature(
        "Dialect: submit with an upload",
        mebibytes,
        "MiB",
        http=lambda _: farm.http("/v1/videos", data={"prompt": PROMPT}, files={"input_reference": content}),
        client=lambda _: farm.openai.videos.create(prompt=PROMPT, input_reference=content),
    )


def _download(farm, mebibytes):
    job_id = history.finished_job(farm, os.urandom(mebibytes * MIB))
    return Feature(
        "Download",
        mebibytes,
        "MiB",
        http=lambda _: farm.download(farm.http, f"/v1/jobs/{job_id}/content"),
        client=lambda _: farm.client.download(job_id, farm.folder / "out.mp4"),
        cli=lambda _: farm.cli("jobs", "download", job_id),
        dashboard=lambda _: farm.download(farm.dashboard, f"/jobs/{job_id}/download/0"),
    )


def _add_lora(farm, mebibytes):
    def through_http(path):
        hashes = []
        with path.open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                sha256 = hashlib.sha256(piece).hexdigest()
                if farm.http("/v1/weights/missing", json={"pieces": [sha256]}).json()["missing"]:
                    farm.http(f"/v1/weights/{sha256}", "PUT", content=piece)
                hashes.append(sha256)
        farm.http("/v1/loras", json={"name": "style", "file": hashes})

    actions = {
        "http": through_http,
        "client": partial(farm.client.add_lora, "style"),
        "cli": partial(farm.cli, "loras", "add", "style"),
    }
    new_lora = partial(sample_files.new_lora, farm.folder, mebibytes)
    yield Feature("Add a LoRA", mebibytes, "MiB", **actions, prepare=new_lora)
    stored = new_lora()
    through_http(stored)
    yield Feature("Add that LoRA again", mebibytes, "MiB", **actions, prepare=lambda: stored)


def batches(farm):
    client = farm.client
    size = 300 * farm.scale
    jobs = [{"prompt": f"{PROMPT}, take {number}", "seconds": 3} for number in range(size)]
    lines = ["prompt;seconds", *(f"{job['prompt']};{job['seconds']}" for job in jobs)]
    shot_list = farm.write("shots.csv", "\n".join(lines).encode())

    def new_batch():
        return client.submit_batch(jobs).id

    def cancelled_batch():
        return client.cancel_batch(new_batch()).id

    yield Feature(
        "Submit a batch; a shot list",
        size,
        "jobs",
        http=lambda _: farm.http("/v1/batches", json={"jobs": jobs}),
        client=lambda _: client.submit_batch(jobs),
        cli=lambda _: farm.cli("submit", shot_list, "--fresh"),
    )
    farm.cli("submit", shot_list)
    yield Feature("Find a shot list's jobs again", size, "jobs", cli=lambda _: farm.cli("submit", shot_list))
    queued = new_batch()
    yield Feature(
        "Read a batch",
        size,
        "jobs",
        http=lambda _: farm.http(f"/v1/batches/{queued}"),
        client=lambda _: client.get_batch(queued),
    )
    yield Feature(
        "A batch's summary",
        size,
        "jobs",
        http=lambda _: farm.http(f"/v1/batches/{queued}/summary"),
        client=lambda _: client.batch_summary(queued),
        cli=lambda _: farm.cli("batches", "get", queued),
    )
    yield Feature(
        "Cancel a batch",
        size,
        "jobs",
        http=lambda batch_id: farm.http(f"/v1/batches/{batch_id}/cancel", "POST"),
        client=client.cancel_batch,
        cli=partial(farm.cli, "batches", "cancel"),
        prepare=new_batch,
    )
    yield Feature(
        "Retry a batch",
        size,
        "jobs",
        http=lambda batch_id: farm.http(f"/v1/batches/{batch_id}/retry", "POST"),
        client=client.retry_batch,
        cli=partial(farm.cli, "batches", "retry"),
        prepare=cancelled_batch,
    )
