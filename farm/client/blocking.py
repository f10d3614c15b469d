"""`Client`: the coroutines of `AsyncClient`, run to their end on a wire that blocks."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from functools import wraps
from typing import Concatenate, ParamSpec, Self, TypeVar, cast

from farm.client.client import AsyncClient
from farm.client.wire import BlockingWire, finish

P = ParamSpec("P")
T = TypeVar("T")


class _Blocked(AsyncClient):
    _new_wire = BlockingWire


def _call(method: Callable[Concatenate[AsyncClient, P], Awaitable[T]]) -> Callable[Concatenate["Client", P], T]:
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._inner, *args, **kwargs))

    return cast(Callable[Concatenate["Client", P], T], wraps(method)(call))


def _each(
    method: Callable[Concatenate[AsyncClient, P], AsyncGenerator[T]],
) -> Callable[Concatenate["Client", P], Generator[T]]:
    def each(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Generator[T]:
        items = method(self._inner, *args, **kwargs)
        try:
            while True:
                yield finish(anext(items))
        except StopAsyncIteration:
            return
        finally:
            finish(items.aclose())

    return cast(Callable[Concatenate["Client", P], Generator[T]], wraps(method)(each))


class Client:
    """`url` and `api_key` default to FARM_URL and FARM_API_KEY. A request is retried for `retry_seconds`."""

    def __init__(self, url: str | None = None, api_key: str | None = None, *, retry_seconds: float = 10) -> None:
        self._inner = _Blocked(url, api_key, retry_seconds=retry_seconds)
        self.url = self._inner.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    close = _call(AsyncClient.close)
    request = _call(AsyncClient.request)

    submit = _call(AsyncClient.submit)
    submit_batch = _call(AsyncClient.submit_batch)
    generate = _call(AsyncClient.generate)
    generate_batch = _call(AsyncClient.generate_batch)
    get = _call(AsyncClient.get)
    jobs = _each(AsyncClient.jobs)
    wait = _call(AsyncClient.wait)
    stream = _each(AsyncClient.stream)
    download = _call(AsyncClient.download)
    download_all = _call(AsyncClient.download_all)
    cancel = _call(AsyncClient.cancel)
    retry = _call(AsyncClient.retry)
    set_priority = _call(AsyncClient.set_priority)
    delete = _call(AsyncClient.delete)
    deliveries = _call(AsyncClient.deliveries)
    upload = _call(AsyncClient.upload)

    get_batch = _call(AsyncClient.get_batch)
    batch_summary = _call(AsyncClient.batch_summary)
    cancel_batch = _call(AsyncClient.cancel_batch)
    retry_batch = _call(AsyncClient.retry_batch)

    models = _call(AsyncClient.models)
    add_model = _call(AsyncClient.add_model)
    upload_model = _call(AsyncClient.upload_model)
    reload_model = _call(AsyncClient.reload_model)
    pause_model = _call(AsyncClient.pause_model)
    resume_model = _call(AsyncClient.resume_model)
    remove_model = _call(AsyncClient.remove_model)
    loras = _call(AsyncClient.loras)
    add_lora = _call(AsyncClient.add_lora)
    pin_lora = _call(AsyncClient.pin_lora)
    unpin_lora = _call(AsyncClient.unpin_lora)
    remove_lora = _call(AsyncClient.remove_lora)

    workers = _call(AsyncClient.workers)
    worker = _call(AsyncClient.worker)
    drain = _call(AsyncClient.drain)
    sleep = _call(AsyncClient.sleep)
    wake = _call(AsyncClient.wake)
    preload = _call(AsyncClient.preload)
    unload = _call(AsyncClient.unload)
    start_profile = _call(AsyncClient.start_profile)
    stop_profile = _call(AsyncClient.stop_profile)
    invite = _call(AsyncClient.invite)
    invites = _call(AsyncClient.invites)
    revoke_invite = _call(AsyncClient.revoke_invite)
    queue = _call(AsyncClient.queue)
    usage = _call(AsyncClient.usage)

    keys = _call(AsyncClient.keys)
    create_key = _call(AsyncClient.create_key)
    rotate_key = _call(AsyncClient.rotate_key)
    revoke_key = _call(AsyncClient.revoke_key)
    set_limits = _call(AsyncClient.set_limits)
    sign_in_link = _call(AsyncClient.sign_in_link)
    webhook_secret = _call(AsyncClient.webhook_secret)
    rotate_webhook_secret = _call(AsyncClient.rotate_webhook_secret)
    redeliver = _call(AsyncClient.redeliver)
