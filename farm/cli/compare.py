"""`farm models compare`: what `fast` saves on one model and what it changes, beside simply taking fewer steps."""

import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from farm.cli.completion import model_names
from farm.cli.connect import connect
from farm.cli.measuring import check_setup, gpu_seconds, metrics_of, psnr
from farm.cli.terminal import json_option, pairs, print_list, say
from farm.client import Client
from farm.spec.errors import InvalidRequest
from farm.spec.job import FILE_TYPES, Job
from farm.spec.request import Format
from farm.spec.values import Value


class Trial(Value):
    name: str
    steps: int
    computed_calls: int
    seconds: float
    speed: float
    psnr_db: float | None
    """Against `lossless`, over every pixel of every seed. None where they are equal."""


@dataclass(frozen=True)
class _Renders:
    """The jobs of one trial, a seed each, and their files."""

    name: str
    jobs: list[Job]
    paths: list[Path]

    @property
    def steps(self) -> int:
        return int(self.jobs[0].request["num_inference_steps"])

    @property
    def computed_calls(self) -> int:
        return metrics_of(self.jobs[0]).computed_calls

    @property
    def seconds(self) -> float:
        return statistics.median(map(gpu_seconds, self.jobs))

    def against(self, lossless: "_Renders") -> Trial:
        return Trial(
            name=self.name,
            steps=self.steps,
            computed_calls=self.computed_calls,
            seconds=round(self.seconds, 3),
            speed=round(lossless.seconds / self.seconds, 2),
            psnr_db=psnr(self.paths, lossless.paths),
        )


def _takes_any_steps(client: Client, name: str) -> bool:
    """Whether the model is known to let a request choose its steps. A distilled one may have a fixed schedule."""
    card = client.model(name).card
    return card is not None and "num_inference_steps" not in card.ignored


def _warm_up(client: Client, request: dict[str, Any]) -> Format:
    """Have the worker load and compile both qualities. Returns the format in which the model's pictures are exact."""
    for quality in ("fast", "lossless"):  # a worker puts off compiling while its jobs are all lossless
        say(f"Warming up {quality}.")
        brief: dict[str, Any] = request | {"quality": quality}
        if _takes_any_steps(client, request["model"]):
            brief["num_inference_steps"] = 2
        [output] = client.generate(**brief).outputs
    if not output.width:
        raise InvalidRequest(f"{request['model']} makes no pictures to compare.")
    return "frames" if output.fps else "png"


def _trials(client: Client, request: dict[str, Any], share: float | None, seeds: int, folder: Path) -> list[Trial]:
    """Render in each way. Jobs go one at a time, so that each is timed alone."""
    format = _warm_up(client, request)
    suffix, _ = FILE_TYPES[format]

    def render(name: str, **changes: Any) -> _Renders:
        say(f"Rendering {name}.")
        jobs = [client.generate(**request | changes, format=format, seed=seed) for seed in range(seeds)]
        paths = [client.download(job, folder / f"{name}-{seed}{suffix}") for seed, job in enumerate(jobs)]
        return _Renders(name, jobs, paths)

    lossless = render("lossless")
    uncached = render("fast-with-no-cache", quality="fast", compute_share=1)
    cached = render("fast", quality="fast", compute_share=share)
    ways = [lossless, uncached, cached]
    if _takes_any_steps(client, request["model"]):
        steps = max(1, round(lossless.steps * cached.computed_calls / lossless.computed_calls))
        ways.append(render("fast-with-fewer-steps", quality="fast", compute_share=1, num_inference_steps=steps))
    return [renders.against(lossless) for renders in ways]


@click.command()
@click.argument("name", shell_complete=model_names)
@click.argument("prompt", required=False)
@click.option("--compute-share", type=click.FloatRange(0.1, 1), help="Of the calls. By default, that of `fast`.")
@click.option("--seeds", type=click.IntRange(1, 100), default=2, show_default=True, help="Renders of each kind.")
@click.option("--set", "fields", multiple=True, callback=pairs, metavar="KEY=VALUE", help="A field of the request.")
@click.option("-o", "folder", type=click.Path(file_okay=False, path_type=Path), help="Keep the renders here.")
@json_option
def compare(
    name: str,
    prompt: str | None,
    compute_share: float | None,
    seeds: int,
    fields: dict[str, Any],
    folder: Path | None,
    as_json: bool,
) -> None:
    """Measure what `fast` saves and what it changes.

    It renders PROMPT at `lossless`; at `fast` with and without the step cache; and with as few steps as the cache
    computed. Higher PSNR is nearer to `lossless`, which is not the same as better: look at the renders too.
    """
    check_setup(fields)
    with tempfile.TemporaryDirectory() as scratch, connect(workers=1) as farm:
        folder = folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        request = {"model": name, "prompt": prompt, **fields}
        trials = _trials(farm.client, request, compute_share, seeds, folder)
    columns = {
        "WAY": lambda trial: trial.name,
        "STEPS": lambda trial: trial.steps,
        "COMPUTED CALLS": lambda trial: trial.computed_calls,
        "SECONDS": lambda trial: trial.seconds,
        "SPEED": lambda trial: f"{trial.speed}x",
        "PSNR": lambda trial: "equal" if trial.psnr_db is None else f"{trial.psnr_db} dB",
    }
    print_list(trials, as_json, columns, "")
