"""Whether a worker on this machine could render: its GPU and kernels, and its way to a model's weights."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from farm.cli.doctor.finding import Finding, Seen
from farm.spec.card import NewModel
from farm.spec.errors import suggest
from farm.spec.model_config import UPLOADED

CHECKUP = [sys.executable, "-P", "-m", "farm_worker.runners.diffusers.checkup"]
CHECKUP_SECONDS = 300


def gpu() -> Iterator[Finding]:
    """In a process of its own: only the engine loads torch, and a broken driver can hang or crash what does."""
    try:
        done = subprocess.run(CHECKUP, capture_output=True, text=True, timeout=CHECKUP_SECONDS)
    except subprocess.TimeoutExpired:
        yield Finding("GPU", False, f"torch did not answer in {CHECKUP_SECONDS} s.", "See whether `nvidia-smi` does.")
        return
    for said in (json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"')):
        yield Finding(said["check"], said["ok"], said["detail"], said.get("remedy"))
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"It ended with status {done.returncode}."
        yield Finding("GPU", False, cause, f"For the whole error, run: python -m {CHECKUP[-1]}")


def usual_model() -> str:
    """With no farm to ask, the one that matters where there is a GPU."""
    from farm.models import presets
    from farm.server.models import registry

    return registry.GPU_DEFAULT if shutil.which("nvidia-smi") else presets.DEMO


def model(name: str, seen: Seen) -> Finding:
    from farm.models import presets

    check, known = f"Model {name}", seen.registry or {preset.name: preset for preset in presets.presets()}
    if (entry := known.get(name)) is None:
        if name in seen.names:
            return Finding(check, None, "Only the database knows its source.", "Run this where a worker runs.")
        return Finding(check, False, "There is no such model.", suggest(name, {*known, *seen.names}))
    if entry.source == presets.DEMO_SOURCE:
        return Finding(check, True, "It ships in the package.")
    if entry.source.startswith("/"):
        if Path(entry.source).exists():
            return Finding(check, True, f"{entry.source} is here.")
        return Finding(check, False, f"{entry.source} is not here.", "Mount it, or use `farm models add --upload`.")
    if entry.source.startswith(UPLOADED):
        return Finding(check, True, "It was uploaded, so workers get it from the bucket.")
    return _on_the_hub(check, entry)


def _on_the_hub(check: str, entry: NewModel) -> Finding:
    import httpx2
    import huggingface_hub as hub
    from huggingface_hub import constants, errors

    owner, name, *file = entry.source.split("/", 2)
    repo, wanted, revision = f"{owner}/{name}", file[0] if file else "model_index.json", entry.options.revision
    cached = isinstance(hub.try_to_load_from_cache(repo, wanted, revision=revision), str)
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repo, wanted, revision=revision), timeout=10)
    except errors.GatedRepoError:
        return Finding(check, False, f"{repo} is gated.", "Accept its terms on the Hub, and give workers HF_TOKEN.")
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        remedy = "Correct its source or revision or, if it is private, give workers HF_TOKEN."
        return Finding(check, False, f"The Hub doesn't show {repo}.", remedy)
    except errors.EntryNotFoundError:
        if file:  # a folder may have a modular index instead
            return Finding(check, False, f"{repo} has no {wanted}.", "Correct its source.")
    except (OSError, httpx2.HTTPError) as error:
        if cached:
            return Finding(check, None, f"The Hub can't be reached, but {repo} is in the cache.")
        remedy = "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or use `farm models add --upload`."
        return Finding(check, False, f"The Hub can't be reached ({type(error).__name__}).", remedy)
    cache = Path(constants.HF_HUB_CACHE).absolute()
    free = shutil.disk_usage(next(path for path in [cache, *cache.parents] if path.exists())).free / 1e9
    if not cached and (needed := entry.options.download_gb or 0) > free:
        remedy = "Free some space, or set HF_HOME to a folder on a larger disk."
        return Finding(check, False, f"It takes about {needed:g} GB, and {cache} has {free:.0f} GB free.", remedy)
    return Finding(check, True, f"{repo} can be downloaded.")
