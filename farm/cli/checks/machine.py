"""Whether a worker on this machine could render: its GPU and kernels, and its way to a model's weights."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from farm.cli.checks.finding import Finding, KnownModels
from farm.spec.card import NewModel, Options
from farm.spec.errors import suggest
from farm.spec.model_config import UPLOADED

CHECKUP = [sys.executable, "-P", "-m", "farm_worker.runners.diffusers.checkup"]
CHECKUP_SECONDS = 300


def gpu() -> Iterator[Finding]:
    """Try the GPU and its kernels, in a process of its own: a broken driver can hang or crash whatever loads torch."""
    try:
        done = subprocess.run(CHECKUP, capture_output=True, text=True, timeout=CHECKUP_SECONDS)
    except subprocess.TimeoutExpired:
        yield Finding.failed("GPU", f"torch did not answer in {CHECKUP_SECONDS} s.", "See whether `nvidia-smi` does.")
        return
    for line in done.stdout.splitlines():
        if line.startswith('{"'):  # Libraries print there too.
            result = json.loads(line)
            yield Finding(result["check"], result["ok"], result["detail"], result.get("remedy"))
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"It ended with status {done.returncode}."
        yield Finding.failed("GPU", cause, f"For the whole error, run: python -m {CHECKUP[-1]}")


def usual_model() -> str:
    """The model to check when there is no farm to ask for its default."""
    from farm.models import presets
    from farm.server.models import registry

    return registry.GPU_DEFAULT if shutil.which("nvidia-smi") else presets.DEMO


def model(name: str, known: KnownModels) -> Iterator[Finding]:
    check = f"Model {name}"
    entries = known.registry or _presets()
    if entry := entries.get(name):
        yield _files(check, entry)
        yield from _shortages(check, entry.options)
    elif name in known.names:
        yield Finding.skipped(check, "Only the database knows its source.", "Run this where a worker runs.")
    else:
        yield Finding.failed(check, "There is no such model.", suggest(name, {*entries, *known.names}))


def _presets() -> dict[str, NewModel]:
    """The presets as the registry gives them, with the memory that each takes."""
    from farm.models import presets

    entries = {}
    for preset in presets.presets():
        options = preset.options.model_copy(update={"memory": presets.memory_of(preset.name)})
        entries[preset.name] = preset.model_copy(update={"options": options})
    return entries


def _shortages(check: str, options: Options) -> Iterator[Finding]:
    from farm.host import needs, nvidia_smi, packages

    if missing := packages.find_missing(packages.classes_named_by(options)):
        yield Finding.failed(check, "A package is missing.", missing)
    weights = needs.Weights.known(options, card=None)
    if weights.size and (shortage := needs.find_shortage(weights, nvidia_smi.largest_gpu_bytes())):
        yield Finding.failed(check, "It doesn't fit in memory.", shortage)


def _files(check: str, entry: NewModel) -> Finding:
    from farm.models import presets

    if entry.source in presets.BUILT_IN_SOURCES:
        return Finding.passed(check, "It ships in the package.")
    if entry.source.startswith("/"):
        if Path(entry.source).exists():
            return Finding.passed(check, f"{entry.source} is here.")
        return Finding.failed(check, f"{entry.source} is not here.", "Mount it, or use `farm models add --upload`.")
    if entry.source.startswith(UPLOADED):
        return Finding.passed(check, "It was uploaded, so workers get it from the bucket.")
    return _on_the_hub(check, entry)


def _on_the_hub(check: str, entry: NewModel) -> Finding:
    import httpx2
    import huggingface_hub as hub
    from huggingface_hub import constants, errors

    owner, name, *file = entry.source.split("/", 2)
    repo = f"{owner}/{name}"
    wanted = file[0] if file else "model_index.json"
    revision = entry.options.revision
    cached = isinstance(hub.try_to_load_from_cache(repo, wanted, revision=revision), str)
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repo, wanted, revision=revision), timeout=10)
    except errors.GatedRepoError:
        return Finding.failed(check, f"{repo} is gated.", "Accept its terms on the Hub, and give workers HF_TOKEN.")
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        remedy = "Correct its source or revision or, if it is private, give workers HF_TOKEN."
        return Finding.failed(check, f"The Hub doesn't show {repo}.", remedy)
    except errors.EntryNotFoundError:
        if file:  # a folder may have a modular index instead
            return Finding.failed(check, f"{repo} has no {wanted}.", "Correct its source.")
    except (OSError, httpx2.HTTPError) as error:
        if cached:
            return Finding.skipped(check, f"The Hub can't be reached, but {repo} is in the cache.")
        remedy = "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or use `farm models add --upload`."
        return Finding.failed(check, f"The Hub can't be reached ({type(error).__name__}).", remedy)
    cache = Path(constants.HF_HUB_CACHE).absolute()
    nearest_existing = next(path for path in [cache, *cache.parents] if path.exists())
    free = shutil.disk_usage(nearest_existing).free / 1e9
    needed = entry.options.download_gb or 0
    if not cached and needed > free:
        remedy = "Free some space, or set HF_HOME to a folder on a larger disk."
        return Finding.failed(check, f"It takes about {needed:g} GB, and {cache} has {free:.0f} GB free.", remedy)
    return Finding.passed(check, f"{repo} can be downloaded.")
