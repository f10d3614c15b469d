"""Features that make or change jobs, and move files."""

import base64
import hashlib
import os
from functools import partial

from bench.interfaces.api_only import PROMPT, QUEUED
from bench.interfaces.feature import Feature
from farm.spec.weights import PIECE_BYTES


def changes(api_only):
    http, client, cli, page, queued = (
        api_only.http,
        api_only.client,
        api_only.cli,
        api_only.page,
        (QUEUED * api_only.scale, "queued"),
    )
    yield Feature(
        "Submit",
        *queued,
        lambda _: http("/v1/jobs", json={"prompt": PROMPT}),
        lambda _: client.submit(PROMPT),
        lambda _: cli("render", PROMPT, "--no-wait"),
        lambda _: page("/jobs", data={"model": "demo", "prompt": PROMPT}),
    )
    for action, method, tail, before in [
        ("cancel", "POST", "/cancel", lambda: client.submit(PROMPT).id),
        ("retry", "POST", "/retry", lambda: client.cancel(client.submit(PROMPT)).id),
        ("delete", "DELETE", "", lambda: client.submit(PROMPT).id),
    ]:

        def send(through, job, method=method, tail=tail):
            through(f"/v1/jobs/{job}{tail}", method)

        ways = partial(send, http), getattr(client, action), partial(cli, "jobs", action), partial(send, page)
        yield Feature(action.capitalize(), *queued, *ways, before)


def transfers(api_only):
    http, client, cli, page, size = api_only.http, api_only.client, api_only.cli, api_only.page, 2 * api_only.scale
    content = os.urandom(size << 20)
    path, address = api_only.file("input.bin", content), f"data:;base64,{base64.b64encode(content).decode()}"

    def upload(through):
        return through("/v1/files", files={"file": content}).json()["id"]

    yield Feature(
        "Submit with an upload",
        size,
        "MiB",
        lambda _: http("/v1/jobs", json={"prompt": PROMPT, "inputs": {"image": upload(http)}}),
        lambda _: client.submit(PROMPT, inputs={"image": path}),
        lambda _: cli("render", PROMPT, "--image", path, "--no-wait"),
        lambda _: page("/jobs", data={"model": "demo", "prompt": PROMPT, "inputs[image]": upload(page)}),
    )
    yield Feature(
        "Submit with a data URL",
        size,
        "MiB",
        lambda _: http("/v1/jobs", json={"prompt": PROMPT, "inputs": {"image": address}}),
        lambda _: client.submit(PROMPT, inputs={"image": address}),
    )
    yield Feature(
        "Dialect: submit with an upload",
        size,
        "MiB",
        lambda _: http("/v1/videos", data={"prompt": PROMPT}, files={"input_reference": content}),
        lambda _: api_only.openai.videos.create(prompt=PROMPT, input_reference=content),
    )
    job = api_only.finished(content * 5)
    yield Feature(
        "Download",
        5 * size,
        "MiB",
        lambda _: api_only.file("out.mp4", http(f"/v1/jobs/{job}/content").content),
        lambda _: client.download(job, api_only.folder / "out.mp4"),
        lambda _: cli("jobs", "download", job),
        lambda _: api_only.file("out.mp4", page(f"/jobs/{job}/download/0").content),
    )

    def add_lora(path):
        hashes = []
        with path.open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                hashes.append(hashlib.sha256(piece).hexdigest())
                if http("/v1/weights/missing", json={"pieces": hashes[-1:]}).json()["missing"]:
                    http(f"/v1/weights/{hashes[-1]}", "PUT", content=piece)
        http("/v1/loras", json={"name": "style", "file": hashes})

    ways = add_lora, partial(client.add_lora, "style"), partial(cli, "loras", "add", "style")
    yield Feature("Add a LoRA", 10 * size, "MiB", *ways, before=partial(api_only.lora, 10 * size))
    add_lora(stored := api_only.lora(10 * size))
    yield Feature("Add that LoRA again", 10 * size, "MiB", *ways, before=lambda: stored)


def batches(api_only):
    http, client, cli, size = api_only.http, api_only.client, api_only.cli, (300 * api_only.scale, "jobs")
    jobs = [{"prompt": f"{PROMPT}, take {number}", "seconds": 3} for number in range(size[0])]
    shots = api_only.file("shots.csv", "\n".join(["prompt;seconds", *(f"{job['prompt']};3" for job in jobs)]).encode())
    yield Feature(
        "Submit a batch; a shot list",
        *size,
        lambda _: http("/v1/batches", json={"jobs": jobs}),
        lambda _: client.submit_batch(jobs),
        lambda _: cli("submit", shots, "--fresh"),
    )
    cli("submit", shots)
    yield Feature("Find a shot list's jobs again", *size, cli=lambda _: cli("submit", shots))

    def submitted():
        return client.submit_batch(jobs).id

    def send(method, tail, batch):
        http(f"/v1/batches/{batch}{tail}", method)

    one = submitted()
    yield Feature("Read a batch", *size, partial(send, "GET", ""), client.get_batch, before=lambda: one)
    for name, method, tail, call, command, before in [
        ("A batch's summary", "GET", "/summary", client.batch_summary, "get", lambda: one),
        ("Cancel a batch", "POST", "/cancel", client.cancel_batch, "cancel", submitted),
        ("Retry a batch", "POST", "/retry", client.retry_batch, "retry", lambda: client.cancel_batch(submitted()).id),
    ]:
        yield Feature(name, *size, partial(send, method, tail), call, partial(cli, "batches", command), before=before)
