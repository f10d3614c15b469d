"""Finds the runners and pipeline classes that this machine's owner installed. Only `load` runs their code."""

from importlib.metadata import EntryPoint, entry_points

from farm.spec.errors import SetupError, suggest
from farm_worker import blame

RUNNERS = "diffusion_farm.runners"
PIPELINES = "diffusion_farm.pipelines"
BUILT_IN_RUNNERS: dict[str, str] = {
    "smooth": "farm_worker.runners.smooth:SmoothRunner",
    "upscaler": "farm_worker.runners.upscaler.runner:Upscaler",
}
"""Each one's module and class, as an entry point gives them."""


def find_runner(name: str) -> EntryPoint:
    """A worker that lacks it leaves the jobs to others, since installing it mends that."""
    if name in BUILT_IN_RUNNERS:
        return EntryPoint(name, BUILT_IN_RUNNERS[name], RUNNERS)
    installed = entry_points(group=RUNNERS)
    if name not in installed.names:
        remedy = "Install its package beside the worker, and restart that."
        known = suggest(name, {*BUILT_IN_RUNNERS, *installed.names})
        raise SetupError(f"runner: This worker has no '{name}'. {remedy} {known}")
    return installed[name]


def find_pipeline(name: str) -> EntryPoint | None:
    return next(iter(entry_points(group=PIPELINES, name=name)), None)


def load(entry: EntryPoint, base: type) -> type:
    """Import an entry point's class, which must derive from `base`."""
    try:
        found = entry.load()
    except (ImportError, AttributeError) as error:
        cause = f"{entry.value}, which is installed as '{entry.name}', can't be imported. {blame.describe(error)}"
        raise SetupError(f"{cause} Install its package again, with its dependencies.") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise SetupError(f"{entry.value}, which is installed as '{entry.name}', must derive from {base.__name__}.")
    return found


def versions(entry: EntryPoint) -> list[str]:
    """Its package's name and version. A built-in one has none."""
    return [f"{entry.dist.name} {entry.dist.version}"] if entry.dist else []
