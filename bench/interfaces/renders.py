"""Features that end in a render. This is the only group that has a worker."""

import json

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
    yield from _storyboard(farm, shots=2 * scale)
    yield _smooth(farm, seconds=4 * scale)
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


def _storyboard(farm, shots):
    """A film of two-second shots, and then the same with its last shot changed."""
    scenes = [{"prompt": PROMPT, "seconds": 2, "cut": True} for _ in range(shots)]
    film = {"scenes": scenes, "seed": 1, **FEW_STEPS}
    yield _request(farm, "Render a storyboard", shots, "shots", film, _storyboard_arguments(farm, "film.json", film))
    earlier = farm.client.generate(**film).id
    changed = film | {"scenes": [*scenes[:-1], scenes[-1] | {"prompt": "a blue square moving up"}]}
    arguments = [*_storyboard_arguments(farm, "changed.json", changed), "--reuse", earlier]
    yield _request(farm, "Change one shot", shots, "shots", changed | {"reuse": earlier}, arguments)


def _storyboard_arguments(farm, name, film):
    return ["render", farm.write(name, json.dumps(film).encode())]


def _smooth(farm, seconds):
    source = farm.client.generate(PROMPT, seconds=seconds, **FEW_STEPS).id
    request = {"model": "smooth", "inputs": {"video": source}, "fps": 16}
    return _request(farm, "Smooth a video", seconds, "s", request, ["render", "--video", source, "--smooth", 16])


def _request(farm, name, size, unit, request, cli_arguments):
    """A job that has one output, and no file to upload."""

    def through_http(_):
        job_id = farm.http("/v1/jobs", json=request, headers=WAIT).json()["id"]
        farm.download(farm.http, f"/v1/jobs/{job_id}/content")

    return Feature(
        name,
        size,
        unit,
        http=through_http,
        client=lambda _: farm.client.download_all(farm.client.generate(**request), farm.folder),
        cli=lambda _: farm.cli(*cli_arguments),
    )


def _flag(field, value):
    if field == "n":
        return f"-n{value}"
    return f"--{field.replace('_', '-')}={value}"
