"""Features that end in a render."""

from bench.interfaces.api_only import PROMPT
from bench.interfaces.feature import WAIT, Feature


def render(api_only, name, size, unit, inputs=None, **fields):
    """From the request to its files on the user's disk. Two steps, so that the model isn't all that is timed."""
    fields, inputs = {"num_inference_steps": 2, **fields}, inputs or {}
    flags = [f"-n{value}" if key == "n" else f"--{key.replace('_', '-')}={value}" for key, value in fields.items()]
    flags += [f"--input={key}={path}" for key, path in inputs.items()]

    def uploaded(send):
        return {key: send("/v1/files", files={"file": path.read_bytes()}).json()["id"] for key, path in inputs.items()}

    def http(_):
        job = api_only.http(
            "/v1/jobs", json={"prompt": PROMPT, "inputs": uploaded(api_only.http), **fields}, headers=WAIT
        )
        for index in range(fields.get("n", 1)):
            api_only.file("out.mp4", api_only.http(f"/v1/jobs/{job.json()['id']}/content?index={index}").content)

    def dashboard(_):
        form = {f"inputs[{key}]": file for key, file in uploaded(api_only.page).items()}
        job = api_only.page("/jobs", data={"model": "demo", "prompt": PROMPT, **form, **fields}).json()["id"]
        api_only.page(f"/v1/jobs/{job}", headers=WAIT)
        api_only.page(f"/jobs/{job}")
        for index in range(fields.get("n", 1)):
            api_only.file("out.mp4", api_only.page(f"/jobs/{job}/download/{index}").content)

    def client(_):
        api_only.client.download_all(api_only.client.generate(PROMPT, inputs=inputs, **fields), api_only.folder)

    return Feature(name, size, unit, http, client, lambda _: api_only.cli("render", PROMPT, *flags), dashboard)


def renders(api_only):
    """The only group with a worker. It comes first, while the queue is empty."""
    scale = api_only.scale
    api_only.site.start("worker")
    api_only.client.generate(PROMPT, num_inference_steps=2, seconds=4)
    yield render(api_only, "Render a video", 4 * scale, "s", seconds=4 * scale)
    yield render(api_only, "Render `n` outputs", scale, "outputs", n=scale)
    yield render(api_only, "Render from a photo", 4 * scale, "megapixels", {"image": api_only.photo(4 * scale)})
    yield render(api_only, "Render on from a 720p video", 3 * scale, "s", {"video": api_only.footage(3 * scale)})
    pictures, brief = {"prompt": PROMPT, "n": scale}, {"num_inference_steps": 2}
    yield Feature(
        "Dialect: render pictures",
        scale,
        "outputs",
        lambda _: api_only.http("/v1/images/generations", json=pictures | brief),
        lambda _: api_only.openai.images.generate(**pictures, extra_body=brief),
    )
    api_only.site.kill("worker")
