"""Features that end in a render."""

from bench.interfaces.desk import PROMPT
from bench.interfaces.feature import WAIT, Feature


def render(desk, name, size, unit, inputs=None, **fields):
    """From the request to its files on the user's disk. Two steps, so that the model isn't all that is timed."""
    fields, inputs = {"num_inference_steps": 2, **fields}, inputs or {}
    flags = [f"-n{value}" if key == "n" else f"--{key.replace('_', '-')}={value}" for key, value in fields.items()]
    flags += [f"--input={key}={path}" for key, path in inputs.items()]

    def uploaded(send):
        return {key: send("/v1/files", files={"file": path.read_bytes()}).json()["id"] for key, path in inputs.items()}

    def http(_):
        job = desk.http("/v1/jobs", json={"prompt": PROMPT, "inputs": uploaded(desk.http), **fields}, headers=WAIT)
        for index in range(fields.get("n", 1)):
            desk.file("out.mp4", desk.http(f"/v1/jobs/{job.json()['id']}/content?index={index}").content)

    def dashboard(_):
        form = {f"inputs[{key}]": file for key, file in uploaded(desk.page).items()}
        job = desk.page("/jobs", data={"model": "demo", "prompt": PROMPT, **form, **fields}).json()["id"]
        desk.page(f"/v1/jobs/{job}", headers=WAIT)
        desk.page(f"/jobs/{job}")
        for index in range(fields.get("n", 1)):
            desk.file("out.mp4", desk.page(f"/jobs/{job}/download/{index}").content)

    def client(_):
        desk.client.download_all(desk.client.generate(PROMPT, inputs=inputs, **fields), desk.folder)

    return Feature(name, size, unit, http, client, lambda _: desk.cli("render", PROMPT, *flags), dashboard)


def renders(desk):
    """The only group with a worker. It comes first, while the queue is empty."""
    scale = desk.scale
    desk.site.start("worker")
    desk.client.generate(PROMPT, num_inference_steps=2, seconds=4)
    yield render(desk, "Render a video", 4 * scale, "s", seconds=4 * scale)
    yield render(desk, "Render `n` outputs", scale, "outputs", n=scale)
    yield render(desk, "Render from a photo", 4 * scale, "megapixels", {"image": desk.photo(4 * scale)})
    yield render(desk, "Render on from a 720p video", 3 * scale, "s", {"video": desk.footage(3 * scale)})
    pictures, brief = {"prompt": PROMPT, "n": scale}, {"num_inference_steps": 2}
    yield Feature(
        "Dialect: render pictures",
        scale,
        "outputs",
        lambda _: desk.http("/v1/images/generations", json=pictures | brief),
        lambda _: desk.openai.images.generate(**pictures, extra_body=brief),
    )
    desk.site.kill("worker")
