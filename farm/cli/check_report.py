"""What `farm models check` found, and how it is printed."""

import json
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import click

from farm.cli.terminal import plain, print_facts, print_table, size
from farm.cli.verdicts import print_verdicts
from farm.host import nvidia_smi
from farm.spec.admin import Worker
from farm.spec.values import Value
from farm.spec.verdicts import ModelDetails

PACKAGES = ("diffusion-farm", "torch", "diffusers", "transformers", "triton", "fa3-fwd")
SHOWN_FIELDS = ("width", "height", "num_frames", "seconds", "num_inference_steps", "guidance_scale", "scheduler")
EQUAL_DB = 100.0
"""Stands for the infinite PSNR of equal pictures, which JSON can't hold."""


class Trial(Value):
    """The two jobs of one quality."""

    quality: str
    first_seconds: float | None = None
    seconds: float | None = None
    peak_memory_mb: int | None = None
    psnr_db: float | None = None
    """Against `exact`. None where there was nothing to compare."""
    setbacks: list[str] = []
    """Why attempts were given up, before one succeeded."""
    failure: str | None = None


class Report(Value):
    model: ModelDetails
    request: dict[str, Any]
    worker: Worker | None
    versions: dict[str, str]
    """On the machine that ran the command. The verdicts give the worker's."""
    trials: list[Trial]
    contact_sheet: Path | None


def local_versions() -> dict[str, str]:
    versions = {"Python": platform.python_version(), platform.system(): platform.machine()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    if drivers := nvidia_smi.query("driver_version"):
        versions["NVIDIA driver"] = drivers[0]
    return versions


def print_report(report: Report) -> None:
    print_facts(_model_facts(report) | _machine_facts(report))
    click.echo()
    exact_seconds = report.trials[0].seconds
    columns = ["QUALITY", "FIRST JOB", "NEXT JOB", "SPEED", "PEAK MEMORY", "PSNR TO EXACT"]
    print_table(columns, [_row(trial, exact_seconds) for trial in report.trials])
    for trial in report.trials:
        for setback in trial.setbacks:
            click.echo(f"At {trial.quality}, an attempt was given up: {plain(setback)}")
        if trial.failure:
            click.echo(f"At {trial.quality}: {plain(trial.failure)}")
    print_verdicts(report.model.verdicts)
    if report.contact_sheet:
        click.echo(f"\nContact sheet: {report.contact_sheet}")


def _model_facts(report: Report) -> dict[str, object]:
    card = report.model.card
    fields = [f"{name}={json.dumps(report.request[name])}" for name in SHOWN_FIELDS if name in report.request]
    return {
        "Model": report.model.name,
        "Pipeline": card.pipeline if card else None,
        "Revision": card.revision if card else None,
        "Weights": _megabytes(card.weights_mb if card else None),
        "Request": " ".join(fields),
    }


def _machine_facts(report: Report) -> dict[str, object]:
    versions = {"This machine": ", ".join(f"{name} {version}" for name, version in report.versions.items())}
    worker = report.worker
    if worker is None:
        return {**versions}
    held = worker.models.get(report.model.name)
    return {
        "Device": f"{worker.device}, {_megabytes(worker.gpu_memory_mb)}" if worker.gpu_memory_mb else "CPU",
        "Loading": _seconds(held.load_seconds) if held else None,
        "Worker's notes": worker.notes,
        **versions,
    }


def _row(trial: Trial, exact_seconds: float | None) -> list[str]:
    if trial.failure:
        return [trial.quality, "failed", "", "", "", ""]
    return [
        trial.quality,
        _seconds(trial.first_seconds),
        _seconds(trial.seconds),
        f"{exact_seconds / trial.seconds:.2f}x" if exact_seconds and trial.seconds else "",
        _megabytes(trial.peak_memory_mb),
        _decibels(trial.psnr_db),
    ]


def _seconds(count: float | None) -> str:
    return "" if count is None else f"{count:.2f} s"


def _megabytes(count: int | None) -> str:
    return size(count * 2**20) if count else ""


def _decibels(psnr_db: float | None) -> str:
    if psnr_db is None:
        return ""
    return "equal" if psnr_db == EQUAL_DB else f"{psnr_db} dB"
