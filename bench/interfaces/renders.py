"""Features that end in a render. This is the only group that has a worker."""

from bench.interfaces import sample_files
from bench.interfaces.feature import Feature
from bench.interfaces.interfaces import PROMPT, WAIT, upload

FEW_STEPS = {"num_inference_steps": 2}
"""So that the model isn't all that is timed."""


def renders(farm):
    scale = farm.scale
    farm.site.start("worker")
    farm.client.generate(PROMPT, seconds=4, **FEW_STEPS)
    yield _render(farm, "Render a video", 4 * scale, "s", inputs={}, seconds=4 * scale)
    yield _render(farm, "Render `n` outputs", scale, "outputs", inputs={}, n=scale)
    photo = sample_files.photo(farm.folder, megapixels=4 * scale)
    yield _render(farm, "Render from a photo", 4 * scale, "megapixels", inputs={"image": photo})
    video = sample_files.video_720p(farm.folder, seconds=3 * scale)
    yield _render(farm, "Render on from a 720p video", 3 * scale, "s", inputs={"video": video})
    pictures = {"prompt": PROMPT, "n": scale}
    yield Feature(
        "Dialect: render pictures",
        scale,
        "outputs",
        http=lambda _: farm.http("/v1/images/generations", json=pictures | FEW_STEPS),
        client=lambda _: farm.openai.images.generate(**pictures, extra_body=FEW_STEPS),
    )
    farm.site.kill("worker")


def _render(farm, name, size, unit, inputs, **fields):
    """From the request to its files on the user's disk."""
    fields = FEW_STEPS | fields
    outputs = range(fields.get("n", 1))

    def through_http(_):
        file_ids = {key: upload(farm.http, path.read_bytes()) for key, path in inputs.items()}
        request = {"prompt": PROMPT, "inputs": file_ids, **fields}
        job_id = farm.http("/v1/jobs", json=request, headers=WAIT).json()["id"]
        for index in outputs:
            farm.download(farm.http, f"/v1/jobs/{job_id}/content?index={index}")

    def through_client(_):
        job = farm.client.generate(PROMPT, inputs=inputs, **fields)
        farm.client.download_all(job, farm.folder)

    def through_cli(_):
        input_flags = [f"--input={key}={path}" for key, path in inputs.items()]
        farm.cli("render", PROMPT, *(_flag(key, value) for key, value in fields.items()), *input_flags)

    def through_dashboard(_):
        file_ids = {f"inputs[{key}]": upload(farm.dashboard, path.read_bytes()) for key, path in inputs.items()}
        form = {"model": "demo", "prompt": PROMPT, **file_ids, **fields}
        job_id = farm.dashboard("/jobs", data=form).json()["id"]
        farm.dashboard(f"/v1/jobs/{job_id}", headers=WAIT)
        farm.dashboard(f"/jobs/{job_id}")
        for index in outputs:
            farm.download(farm.dashboard, f"/jobs/{job_id}/download/{index}")

    return Feature(
        name, size, unit, http=through_http, client=through_client, cli=through_cli, dashboard=through_dashboard
    )


def _flag(field, value):
    if field == "n":
        return f"-n{value}"
    return f"--{field.replace('_', '-')}={value}"
