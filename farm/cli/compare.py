"""`farm models compare`: what `fast` saves on one model and what it changes, beside simply taking fewer steps."""

import math
import statistics
import tempfile
import zipfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import click

from farm.cli.completion import model_names
from farm.cli.connect import connect
from farm.cli.terminal import json_option, pairs, print_list, say
from farm.client import Client
from farm.spec.errors import InvalidRequest, SetupError
from farm.spec.job import FILE_TYPES, Job, Metrics
from farm.spec.values import Value

GPU_STAGES = ("preparing", "denoising", "decoding")


class Way(Value):
    name: str
    steps: int
    computed_calls: int
    seconds: float
    speed: float
    psnr_db: float | None
    """Against `lossless`, over every pixel of every seed. None where they are equal."""


def _frames(path: Path) -> Iterator[IO[bytes]]:
    if path.suffix != ".zip":
        with path.open("rb") as file:
            yield file
        return
    with zipfile.ZipFile(path) as archive:
        yield from (archive.open(name) for name in archive.namelist() if name.endswith(".png"))


def _squared_errors(one: Path, other: Path) -> Iterator[float]:
    from PIL import Image, ImageChops, ImageStat

    for a, b in zip(_frames(one), _frames(other), strict=True):
        yield from (rms**2 for rms in ImageStat.Stat(ImageChops.difference(Image.open(a), Image.open(b))).rms)


def _metrics(job: Job) -> Metrics:
    return job.metrics or Metrics()


def _ways(client: Client, request: dict[str, Any], share: float | None, seeds: int, folder: Path) -> Iterator[Way]:
    """Jobs go one at a time, so that each is timed alone."""

    def generate(**changes: Any) -> Job:
        return client.generate(**request | changes)

    for quality in ("lossless", "fast"):
        say(f"Warming up {quality}.")
        [made] = generate(num_inference_steps=2, quality=quality).outputs
    if not made.width:
        raise InvalidRequest(f"{request['model']} makes no pictures to compare.")
    request["format"] = "frames" if made.fps else "png"
    done: dict[str, tuple[list[Path], Way]] = {}

    def render(name: str, **changes: Any) -> Way:
        say(f"Rendering {name}.")
        jobs = [generate(**changes, seed=seed) for seed in range(seeds)]
        suffix = FILE_TYPES[request["format"]][0]
        paths = [client.download(job, folder / f"{name}-{seed}{suffix}") for seed, job in enumerate(jobs)]
        seconds = statistics.median(sum(_metrics(job).stage_seconds[stage] for stage in GPU_STAGES) for job in jobs)
        wanted, reference = done.get("lossless", (paths, None))
        error = statistics.mean(each for pair in zip(paths, wanted, strict=True) for each in _squared_errors(*pair))
        way = Way(
            name=name,
            steps=jobs[0].request["num_inference_steps"],
            computed_calls=_metrics(jobs[0]).computed_calls,
            seconds=round(seconds, 3),
            speed=round(reference.seconds / seconds, 2) if reference else 1,
            psnr_db=round(10 * math.log10(255**2 / error), 1) if error else None,
        )
        done[name] = paths, way
        return way

    yield (whole := render("lossless"))
    yield render("fast-with-no-cache", quality="fast", compute_share=1)
    yield (cached := render("fast", quality="fast", compute_share=share))
    fewer = max(1, round(whole.steps * cached.computed_calls / whole.computed_calls))
    yield render("fast-with-fewer-steps", quality="fast", compute_share=1, num_inference_steps=fewer)


@click.command()
@click.argument("name", shell_complete=model_names)
@click.argument("prompt", required=False)
@click.option("--compute-share", type=click.FloatRange(0.1, 1), help="Of the calls. By default, that of `fast`.")
@click.option("--seeds", type=click.IntRange(1, 100), default=2, show_default=True, help="Renders of each kind.")
@click.option("--set", "fields", multiple=True, callback=pairs, metavar="KEY=VALUE", help="A field of the request.")
@click.option("-o", "folder", type=click.Path(file_okay=False, path_type=Path), help="Keep the renders here.")
@json_option
def compare(
    name: str, prompt: str | None, compute_share: float | None, seeds: int,
    fields: dict[str, Any], folder: Path | None, as_json: bool,
) -> None:  # fmt: skip
    """Measure what `fast` saves and what it changes.

    It renders PROMPT at `lossless`; at `fast` with and without the step cache; and with as few steps as the cache
    computed. Higher PSNR is nearer to `lossless`, which is not the same as better: look at the renders too.
    """
    if not find_spec("PIL"):
        raise SetupError("Comparing pictures needs Pillow: pip install pillow")
    if own := fields.keys() & {"model", "prompt", "seed", "quality", "compute_share", "format", "n"}:
        raise InvalidRequest(f"--set {min(own)}: The comparison sets that itself.")
    with tempfile.TemporaryDirectory() as scratch, connect(workers=1) as farm:
        (folder := folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        ways = list(_ways(farm.client, {"model": name, "prompt": prompt, **fields}, compute_share, seeds, folder))
    columns = {
        "WAY": lambda way: way.name,
        "STEPS": lambda way: way.steps,
        "COMPUTED CALLS": lambda way: way.computed_calls,
        "SECONDS": lambda way: way.seconds,
        "SPEED": lambda way: f"{way.speed}x",
        "PSNR": lambda way: "equal" if way.psnr_db is None else f"{way.psnr_db} dB",
    }
    print_list(ways, as_json, columns, "")
