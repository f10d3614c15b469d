"""`Client`: the coroutines of `AsyncClient`, run to their end on a transport that blocks."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from functools import wraps
from typing import Concatenate, ParamSpec, Self, TypeVar, cast

from farm.client.client import AsyncClient
from farm.client.transport import BlockingTransport, run_to_end

P = ParamSpec("P")
T = TypeVar("T")


class _BlockingAsyncClient(AsyncClient):
    _new_transport = BlockingTransport


def _blocking(method: Callable[Concatenate[AsyncClient, P], Awaitable[T]]) -> Callable[Concatenate["Client", P], T]:
    """Turn a coroutine of AsyncClient into a method of Client, with the same signature and docstring."""

    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_to_end(method(self._inner, *args, **kwargs))

    return cast(Callable[Concatenate["Client", P], T], wraps(method)(call))


def _blocking_generator(
    method: Callable[Concatenate[AsyncClient, P], AsyncGenerator[T]],
) -> Callable[Concatenate["Client", P], Generator[T]]:
    """Likewise for an async generator."""

    def each(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Generator[T]:
        items = method(self._inner, *args, **kwargs)
        try:
            while True:
                yield run_to_end(anext(items))
        except StopAsyncIteration:
            return
        finally:
            run_to_end(items.aclose())

    return cast(Callable[Concatenate["Client", P], Generator[T]], wraps(method)(each))


class Client:
    """`url` and `api_key` default to FARM_URL and FARM_API_KEY. A request is retried for `retry_seconds`.

    With an admin's key, `account` names another account, whose jobs, batches and files the client then works on.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        retry_seconds: float = 10,
        account: str | None = None,
    ) -> None:
        self._inner = _BlockingAsyncClient(url, api_key, retry_seconds=retry_seconds, account=account)
        self.url = self._inner.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    close = _blocking(AsyncClient.close)
    request = _blocking(AsyncClient.request)

    submit = _blocking(AsyncClient.submit)
    submit_batch = _blocking(AsyncClient.submit_batch)
    estimate = _blocking(AsyncClient.estimate)
    generate = _blocking(AsyncClient.generate)
    generate_batch = _blocking(AsyncClient.generate_batch)
    get = _blocking(AsyncClient.get)
    timeline = _blocking(AsyncClient.timeline)
    jobs = _blocking_generator(AsyncClient.jobs)
    wait = _blocking(AsyncClient.wait)
    stream = _blocking_generator(AsyncClient.stream)
    download = _blocking(AsyncClient.download)
    download_all = _blocking(AsyncClient.download_all)
    cancel = _blocking(AsyncClient.cancel)
    retry = _blocking(AsyncClient.retry)
    set_priority = _blocking(AsyncClient.set_priority)
    delete = _blocking(AsyncClient.delete)
    deliveries = _blocking(AsyncClient.deliveries)
    upload = _blocking(AsyncClient.upload)
    files = _blocking(AsyncClient.files)
    delete_file = _blocking(AsyncClient.delete_file)

    batches = _blocking_generator(AsyncClient.batches)
    download_batch = _blocking(AsyncClient.download_batch)
    get_batch = _blocking(AsyncClient.get_batch)
    batch_summary = _blocking(AsyncClient.batch_summary)
    cancel_batch = _blocking(AsyncClient.cancel_batch)
    retry_batch = _blocking(AsyncClient.retry_batch)

    models = _blocking(AsyncClient.models)
    model = _blocking(AsyncClient.model)
    add_model = _blocking(AsyncClient.add_model)
    upload_model = _blocking(AsyncClient.upload_model)
    reload_model = _blocking(AsyncClient.reload_model)
    pause_model = _blocking(AsyncClient.pause_model)
    resume_model = _blocking(AsyncClient.resume_model)
    remove_model = _blocking(AsyncClient.remove_model)
    loras = _blocking(AsyncClient.loras)
    add_lora = _blocking(AsyncClient.add_lora)
    pin_lora = _blocking(AsyncClient.pin_lora)
    unpin_lora = _blocking(AsyncClient.unpin_lora)
    remove_lora = _blocking(AsyncClient.remove_lora)

    workers = _blocking(AsyncClient.workers)
    worker = _blocking(AsyncClient.worker)
    drain = _blocking(AsyncClient.drain)
    sleep = _blocking(AsyncClient.sleep)
    wake = _blocking(AsyncClient.wake)
    preload = _blocking(AsyncClient.preload)
    unload = _blocking(AsyncClient.unload)
    start_profile = _blocking(AsyncClient.start_profile)
    stop_profile = _blocking(AsyncClient.stop_profile)
    invite = _blocking(AsyncClient.invite)
    invites = _blocking(AsyncClient.invites)
    revoke_invite = _blocking(AsyncClient.revoke_invite)
    queue = _blocking(AsyncClient.queue)
    usage = _blocking(AsyncClient.usage)

    keys = _blocking(AsyncClient.keys)
    create_key = _blocking(AsyncClient.create_key)
    rotate_key = _blocking(AsyncClient.rotate_key)
    revoke_key = _blocking(AsyncClient.revoke_key)
    accounts = _blocking(AsyncClient.accounts)
    account = _blocking(AsyncClient.account)
    erase_account = _blocking(AsyncClient.erase_account)
    restrictions = _blocking(AsyncClient.restrictions)
    restrict = _blocking(AsyncClient.restrict)
    lift_restriction = _blocking(AsyncClient.lift_restriction)
    set_limits = _blocking(AsyncClient.set_limits)
    sign_in_link = _blocking(AsyncClient.sign_in_link)
    webhook_secret = _blocking(AsyncClient.webhook_secret)
    rotate_webhook_secret = _blocking(AsyncClient.rotate_webhook_secret)
    redeliver = _blocking(AsyncClient.redeliver)
