"""A job's own thread, run like a coroutine: it and the engine's loop never run at the same time.

Greenlets would be lighter, but a C++ error inside one takes the process down, and torch's modes leak between them.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch

_here = threading.local()


@dataclass(frozen=True)
class Finished:
    error: BaseException | None


@dataclass(frozen=True)
class Answer:
    value: Any = None
    error: BaseException | None = None


@dataclass(frozen=True)
class LoopCall:
    work: Callable[[], Any]
    device_type: str
    autocast: torch.dtype | None
    """The mode that the job's thread was in, which the loop's thread doesn't share."""

    def run(self) -> Any:
        with torch.no_grad(), torch.autocast(self.device_type, self.autocast, self.autocast is not None):
            return self.work()


def autocast_mode(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


class JobThread:
    def __init__(self, body: Callable[[], None], device: torch.device) -> None:
        self.device_type = device.type
        self._inward: SimpleQueue[Answer] = SimpleQueue()
        self._outward: SimpleQueue[Any] = SimpleQueue()
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._random = [generator.get_state() for generator in self._generators]
        # Not from a pool: a thread that has done wide work keeps an OpenMP team, which slows every other team.
        threading.Thread(target=self._run, args=(body,), name="job", daemon=True).start()

    def resume(self, answer: Answer) -> Any:
        """Run the job until it parks or finishes, on its own global random state, which some pipelines draw from."""
        for generator, state in zip(self._generators, self._random, strict=True):
            generator.set_state(state)
        self._inward.put(answer)
        while isinstance(parked := self._outward.get(), LoopCall):
            try:
                self._inward.put(Answer(parked.run()))
            except Exception as error:  # noqa: BLE001 - it is raised again in the job's thread
                self._inward.put(Answer(error=error))
        self._random = [generator.get_state() for generator in self._generators]
        return parked

    def park(self, request: Any) -> Any:
        self._outward.put(request)
        return self._wait()

    def _wait(self) -> Any:
        answer = self._inward.get()
        if answer.error:
            raise answer.error
        return answer.value

    def _run(self, body: Callable[[], None]) -> None:
        _here.strand = self
        try:
            self._wait()
            with torch.no_grad():
                body()
        except BaseException as error:  # noqa: BLE001 - the job boundary
            self._outward.put(Finished(error))
        else:
            self._outward.put(Finished(None))


def current() -> JobThread | None:
    strand: JobThread | None = getattr(_here, "strand", None)
    return strand


def on_loop_thread(work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a job's heavy work. Each thread would otherwise plan its own kernels, and start its own team of threads."""
    if (job := current()) is None:
        return work(*args, **kwargs)
    return job.park(LoopCall(partial(work, *args, **kwargs), job.device_type, autocast_mode(job.device_type)))
