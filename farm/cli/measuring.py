"""Measures finished renders: their time on the GPU, and how far their pictures are from each other."""

import math
import statistics
import zipfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from farm.spec.errors import InvalidRequest, SetupError
from farm.spec.job import Job, Metrics

GPU_STAGES = ("preparing", "denoising", "decoding")
OWN_FIELDS = {"model", "prompt", "seed", "quality", "compute_share", "format", "n"}


def check_setup(fields: dict[str, Any]) -> None:
    """Raise unless renders with these `--set` fields can be measured here."""
    if not find_spec("PIL"):
        raise SetupError("Comparing pictures needs Pillow: pip install pillow")
    if own := fields.keys() & OWN_FIELDS:
        raise InvalidRequest(f"--set {min(own)}: This command sets that itself.")


def metrics_of(job: Job) -> Metrics:
    return job.metrics or Metrics()


def gpu_seconds(job: Job) -> float:
    return sum(metrics_of(job).stage_seconds.get(stage, 0) for stage in GPU_STAGES)


def frames(path: Path) -> Iterator[IO[bytes]]:
    """The PNG files of a render: those in a zip of frames, or the picture itself."""
    if path.suffix != ".zip":
        with path.open("rb") as file:
            yield file
        return
    with zipfile.ZipFile(path) as archive:
        yield from (archive.open(name) for name in archive.namelist() if name.endswith(".png"))


def psnr(paths: Sequence[Path], reference_paths: Sequence[Path]) -> float | None:
    """In decibels, over every pixel of every render. None where they are equal."""
    errors: list[float] = []
    for path, reference in zip(paths, reference_paths, strict=True):
        errors += _squared_errors(path, reference)
    mean_error = statistics.mean(errors)
    return round(10 * math.log10(255**2 / mean_error), 1) if mean_error else None


def _squared_errors(one: Path, other: Path) -> Iterator[float]:
    from PIL import Image, ImageChops, ImageStat

    for frame, other_frame in zip(frames(one), frames(other), strict=True):
        difference = ImageChops.difference(Image.open(frame), Image.open(other_frame))
        yield from (rms**2 for rms in ImageStat.Stat(difference).rms)
