"""A job's own thread, run like a coroutine: it and the engine's loop never run at the same time.

Greenlets would be lighter, but a C++ error inside one takes the process down, and torch's modes leak
between them.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch

_this_thread = threading.local()


class Stopped(BaseException):
    """Raised in a job's thread to end it.

    It is not an Exception, so that no pipeline catches it.
    """


@dataclass(frozen=True)
class Answer:
    """What a job's thread is resumed with."""

    value: Any = None
    error: BaseException | None = None


@dataclass(frozen=True)
class Pause:
    """The job gives the GPU to others, at least until a condition holds."""

    until: Callable[[], bool]


@dataclass(frozen=True)
class Finished:
    error: BaseException | None


@dataclass(frozen=True)
class LoopCall:
    """Work that a job hands to the loop's thread, within its own turn."""

    work: Callable[[], Any]
    autocast: torch.dtype | None
    """The mode that the job's thread was in, which the loop's thread doesn't share."""


class JobThread:
    def __init__(self, body: Callable[[], None], device: torch.device) -> None:
        self.device_type = device.type
        self._answers: SimpleQueue[Answer] = SimpleQueue()
        self._requests: SimpleQueue[Any] = SimpleQueue()
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._random_states = [generator.get_state() for generator in self._generators]
        # Not from a pool: a thread that has done wide work keeps an OpenMP team, which slows every
        # other team.
        threading.Thread(target=self._run, args=(body,), name="job", daemon=True).start()

    def resume(self, answer: Answer) -> Any:
        """Run the job until it suspends itself or finishes, and return what it waits for.

        It runs on its own global random state, which some pipelines draw from.
        """
        for generator, state in zip(self._generators, self._random_states, strict=True):
            generator.set_state(state)
        self._answers.put(answer)
        while isinstance(request := self._requests.get(), LoopCall):
            self._answers.put(self._answer(request))
        self._random_states = [generator.get_state() for generator in self._generators]
        return request

    def suspend(self, request: Any) -> Any:
        """On the job's thread: hand a request to the loop, and wait for its answer."""
        self._requests.put(request)
        return self._wait()

    def _answer(self, request: LoopCall) -> Answer:
        try:
            with without_gradients(self.device_type, request.autocast):
                return Answer(request.work())
        except Exception as error:  # noqa: BLE001 - it is raised again in the job's thread
            return Answer(error=error)

    def _wait(self) -> Any:
        answer = self._answers.get()
        if answer.error:
            raise answer.error
        return answer.value

    def _run(self, body: Callable[[], None]) -> None:
        _this_thread.job = self
        try:
            self._wait()
            with torch.no_grad():
                body()
        except BaseException as error:  # noqa: BLE001 - the job boundary
            self._requests.put(Finished(error))
        else:
            self._requests.put(Finished(None))


def current() -> JobThread | None:
    job: JobThread | None = getattr(_this_thread, "job", None)
    return job


def autocast_mode(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


@contextmanager
def without_gradients(device_type: str, autocast: torch.dtype | None) -> Iterator[None]:
    """Put this thread into the modes that a job's thread was in."""
    with torch.no_grad(), torch.autocast(device_type, autocast, enabled=autocast is not None):
        yield


def on_loop_thread(work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a job's heavy work on the loop's thread.

    Each job's thread would otherwise plan its own kernels, and start its own team of threads.
    """
    job = current()
    if job is None:
        return work(*args, **kwargs)
    return job.suspend(LoopCall(partial(work, *args, **kwargs), autocast_mode(job.device_type)))


def pause(until: Callable[[], bool] = lambda: True) -> None:
    """End this job's turn.

    Its next one is heavy work of its own, which can run beside the others' next call.
    """
    if job := current():
        job.suspend(Pause(until))
