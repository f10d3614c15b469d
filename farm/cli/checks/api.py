"""What can be checked with only a URL and a key."""

from collections.abc import Callable, Iterator

import httpx2

from farm.cli.checks.finding import Finding, KnownModels
from farm.client import Client
from farm.client.transport import HTTP_OPTIONS
from farm.spec.errors import FarmError, Forbidden, Unauthorized


def check(connect: Callable[[], Client], known: KnownModels) -> Iterator[Finding]:
    try:
        with connect() as client:
            models = client.models()
            known.names = [model.name for model in models]
            known.default_model = next((model.name for model in models if model.default), None)
            yield Finding.passed("API", f"{httpx2.URL(client.url).netloc.decode()} answers, and takes the key.")
            yield from _workers(client)
            yield _links(client)
    except Unauthorized as error:
        yield Finding.failed("API", error.message, "Set FARM_API_KEY. An admin makes one with `farm keys create`.")
    except FarmError as error:
        yield Finding.failed("API", error.message, "Correct FARM_URL, or look at the log of `farm api`.")


def _workers(client: Client) -> Iterator[Finding]:
    try:
        workers = client.workers()
    except Forbidden:
        yield Finding.skipped("Workers", "Only an admin's key can see them.")
        return
    taking = [worker for worker in workers if worker.state in ("starting", "idle", "loading", "rendering")]
    detail = f"{len(taking)} of {len(workers)} take jobs."
    if taking:
        yield Finding.passed("Workers", detail)
    elif workers:
        yield Finding.failed("Workers", detail, "`farm workers list` says why; `farm workers wake` wakes one.")
    else:
        yield Finding.failed("Workers", detail, "Run `farm worker`.")
    for worker in workers:
        for model, cause in worker.unfit.items():
            yield Finding.failed("Workers", f"{worker.id} can't serve {model}.", cause)


def _links(client: Client) -> Finding:
    """Open an output's link. It names the object store by an address that the farm itself never tries."""
    job = next(client.jobs(status="succeeded", limit=1), None)
    if job is None or not job.outputs:
        return Finding.skipped("Downloads", "There is no output to try yet.")
    where = httpx2.URL(job.outputs[0].url).netloc.decode()
    try:
        with httpx2.Client(**HTTP_OPTIONS) as http, http.stream("GET", job.outputs[0].url) as response:
            if response.is_success:
                return Finding.passed("Downloads", f"{where} serves outputs to this machine.")
            cause = f"answered {response.status_code}"
    except httpx2.TransportError as error:
        cause = f"can't be reached ({type(error).__name__})"
    remedy = "Set the API's FARM_S3_PUBLIC_ENDPOINT to the address by which users reach the object store."
    return Finding.failed("Downloads", f"{where} {cause}.", remedy)
