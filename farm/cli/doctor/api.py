"""What can be checked with only a URL and a key."""

from collections.abc import Iterator

import httpx2

from farm.cli.connect import running_farm
from farm.cli.doctor.finding import Finding, Seen
from farm.client import Client
from farm.client.wire import OPTIONS
from farm.spec.errors import FarmError, Forbidden, Unauthorized


def check(seen: Seen) -> Iterator[Finding]:
    try:
        with running_farm() as client:
            models = client.models()
            seen.names = [model.name for model in models]
            seen.default_model = next((model.name for model in models if model.default), None)
            yield Finding("API", True, f"{httpx2.URL(client.url).netloc.decode()} answers, and takes the key.")
            yield from _workers(client)
            yield _links(client)
    except Unauthorized as error:
        yield Finding("API", False, error.message, "Set FARM_API_KEY. An admin makes one with `farm keys create`.")
    except FarmError as error:
        yield Finding("API", False, error.message, "Correct FARM_URL, or look at the log of `farm api`.")


def _workers(client: Client) -> Iterator[Finding]:
    try:
        workers = client.workers()
    except Forbidden:
        yield Finding("Workers", None, "Only an admin's key can see them.")
        return
    taking = [worker for worker in workers if worker.state in ("starting", "idle", "loading", "rendering")]
    remedy = "`farm workers list` says why; `farm workers wake` wakes one." if workers else "Run `farm worker`."
    yield Finding("Workers", bool(taking), f"{len(taking)} of {len(workers)} take jobs.", None if taking else remedy)
    for worker in workers:
        for model, cause in worker.unfit.items():
            yield Finding("Workers", False, f"{worker.id} can't serve {model}.", cause)


def _links(client: Client) -> Finding:
    """They name the object store by an address that the farm itself never tries."""
    job = next(client.jobs(status="succeeded", limit=1), None)
    if job is None or not job.outputs:
        return Finding("Downloads", None, "There is no output to try yet.")
    where = httpx2.URL(job.outputs[0].url).netloc.decode()
    try:
        with httpx2.Client(**OPTIONS) as http, http.stream("GET", job.outputs[0].url) as response:
            if response.is_success:
                return Finding("Downloads", True, f"{where} serves outputs to this machine.")
            cause = f"answered {response.status_code}"
    except httpx2.TransportError as error:
        cause = f"can't be reached ({type(error).__name__})"
    remedy = "Set the API's FARM_S3_PUBLIC_ENDPOINT to the address by which users reach the object store."
    return Finding("Downloads", False, f"{where} {cause}.", remedy)
