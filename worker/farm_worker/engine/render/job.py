"""One attempt inside the engine: its windows, one after another, and how it ends."""

import hashlib
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import structlog
import torch

from farm.spec.errors import InvalidRequest
from farm.spec.plan import Window, make_plan
from farm.spec.request import JobRequest
from farm_worker import blame
from farm_worker.calls import job_thread, seam
from farm_worker.calls.device import raise_if_device_error, raise_if_fatal, wait_for_stream
from farm_worker.calls.job_thread import Finished, JobThread, Stopped
from farm_worker.calls.journal import Journal, read_chunks
from farm_worker.calls.steps import Steps
from farm_worker.calls.task import Task
from farm_worker.engine.loaded_model import LoadedModel
from farm_worker.engine.render import chain, outputs
from farm_worker.engine.render.chain import Carry
from farm_worker.engine.render.handoff import Handoff
from farm_worker.engine.render.previews import Previewer
from farm_worker.engine.render.reporter import Reporter
from farm_worker.protocol import Configure, Ended, Report, Start
from farm_worker.runners.runner import Output, Pixels, WindowRequest
from farm_worker.speed.step_cache import StepCache

SHAPE_ERRORS = (RuntimeError, ValueError, IndexError, AttributeError, TypeError)
"""What a model may raise when it is given a tensor that doesn't fit it."""
log = structlog.get_logger()


class RenderJob:
    def __init__(
        self,
        start: Start,
        model: LoadedModel,
        settings: Configure,
        writer: ThreadPoolExecutor,
        send: Callable[[Report], None],
    ) -> None:
        self.model_name = start.request.model
        self._start = start
        self._request = start.request
        self._workspace = start.workspace
        self._model = model
        self._plan = make_plan(start.request, model.card)
        self._to_render = [number for number in start.part if number not in start.finished]
        self._recipe = model.recipe_for(start)
        self._handoff = Handoff(start.attempt_id, start.workspace, writer, send)
        journal = Journal(model.device, settings.journal_seconds, skips_steps=self._recipe.step_cache)
        self.task = Task(JobThread(self._run, model.device), journal, self._recipe, start.precedence)
        self._reporter = Reporter(start, self._plan, self.task, model.loop, model.device, send)
        model.loop.tasks.append(self.task)

    @property
    def has_finished(self) -> bool:
        return isinstance(self.task.state, Finished)

    @property
    def cannot_write(self) -> bool:
        return self._handoff.failure is not None

    def stop(self) -> None:
        self._model.loop.interrupt(self.task, Stopped())

    def close(self, *, shared: bool) -> Ended:
        """Hand over the rest of its journal, and say how it ended.

        `shared`: other jobs are in the engine.
        """
        assert isinstance(self.task.state, Finished)
        ended = self._judge(self.task.state.error, shared=shared)
        try:
            self.task.journal.flush()
        except Exception as error:  # noqa: BLE001 - the job boundary: the next attempt only has more to compute
            raise_if_fatal(error, self._model.device)
            log.warning("journal_lost", attempt=ended.attempt_id, cause=blame.describe(error))
        self.task.journal.close()
        self._reporter.report()
        self._handoff.end(ended)
        return ended

    def _judge(self, error: BaseException | None, *, shared: bool) -> Ended:
        attempt_id = self._start.attempt_id
        if error is None:
            return Ended(attempt_id, "rendered")
        if isinstance(error, Stopped):
            _drop_tracebacks(error)
            return Ended(attempt_id, "stopped")
        raise_if_fatal(error, self._model.device)
        judgement = blame.judge(error, self._workspace.path, checking_request=not self.task.workloads)
        unexplained = judgement.how == "errored"
        log.warning(
            "render_ended",
            attempt=attempt_id,
            how=judgement.how,
            cause=blame.describe(error),
            exc_info=error if unexplained else None,
        )
        _drop_tracebacks(error)
        return Ended(attempt_id, judgement.how, judgement.cause, shared=shared)

    # The rest runs on the job's own thread.

    def _run(self) -> None:
        if self._request.generator_device == "cuda" and self._model.device.type != "cuda":
            raise InvalidRequest("generator_device: This worker has no GPU. Use cpu.")
        self._reporter.begin()
        lead_in = self._plan.lead_in(self._start.part, self._start.finished)
        carry = None if lead_in is None else self._render_lead_in(lead_in)
        for number in self._to_render:
            # A job that runs alone lets others in between its windows.
            gives_way = self.task.alone and number != self._to_render[0]
            if gives_way or not self._handoff.has_room():
                job_thread.pause(until=self._handoff.has_room)
            if self._plan.window(number).opens_shot:
                carry = self._opening(self._plan.window(number))
            elif number - 1 in self._start.finished:
                carry = Carry.load(self._workspace.carry(number - 1))
            carry = self._render_window(number, carry)
        self._reporter.enter(None)

    def _opening(self, window: Window) -> Carry | None:
        """The user's frames that a shot goes on from, or the reused job's, if any."""
        if window.opening is None:
            return None
        return Carry(np.load(self._workspace.decoded_input(window.opening)))

    def _render_window(self, number: int, carry: Carry | None) -> Carry | None:
        """Render a window and hand it over. Returns what the next one goes on from."""
        with self._excerpts(number) as excerpts:
            self._reporter.enter("preparing")
            window = self._window_request(number, carry, excerpts)
            if self._recipe.journalled:
                self._open_journal(number, window)
            output = self._render(window, self._reporter.new_steps(), previews=number == 0)
        self._reporter.enter(None)
        carry = self._hand_over(number, window, output, carry)
        self.task.journal.close()
        self._reporter.finish_window()
        return carry

    def _render_lead_in(self, number: int) -> Carry:
        """Render another part's last window, and keep only the frames that this part fades in from."""
        with self._excerpts(number) as excerpts:
            window = self._window_request(number, None, excerpts)
            output = self._render(window, Steps(), previews=False)
        _, carry = chain.cross_fade(self._checked_frames(output, window.window), window.window, None)
        return carry

    @contextmanager
    def _excerpts(self, number: int) -> Iterator[dict[str, Path]]:
        """Wait for a window's stretch of each long input, and delete those once they are used."""
        excerpts = {name: self._workspace.excerpt(name, number) for name in self._plan.excerpted}
        if excerpts:
            job_thread.pause(until=lambda: all(path.exists() for path in excerpts.values()))
        yield excerpts
        for path in excerpts.values():
            path.unlink()

    def _window_request(self, number: int, carry: Carry | None, excerpts: dict[str, Path]) -> WindowRequest:
        planned = self._plan.window(number)
        return WindowRequest(
            request=self._request_for(planned),
            window=planned,
            width=self._plan.width,
            height=self._plan.height,
            seed=self._plan.seed_of(number),
            inputs=self._input_files(planned) | excerpts,
            history=carry.tail if carry and not self._plan.cross_fades else None,
        )

    def _request_for(self, window: Window) -> JobRequest:
        if window.negative_prompt is None:
            return self._request
        return self._request.model_copy(update={"negative_prompt": window.negative_prompt})

    def _input_files(self, window: Window) -> dict[str, Path]:
        files = {}
        for name, source in window.inputs.items():
            tensors = self._workspace.tensors(source)
            files[name] = tensors if tensors.exists() else self._workspace.decoded_input(source)
        return files

    def _open_journal(self, number: int, window: WindowRequest) -> None:
        runner = self._model.runner
        identity = [
            self._model.card.revision,
            runner.library_versions,
            self._recipe.for_journal,
            number,
            runner.settings_of(window),
            window.seed,
            self._request.generator_device,
            self._request.compute_share,
        ]
        header = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        chunks = self._workspace.replays() if number == self._to_render[0] else {}
        self.task.journal.open(read_chunks(chunks, header), partial(self._handoff.chunk, number, header))

    def _render(self, window: WindowRequest, steps: Steps, *, previews: bool) -> Output:
        def render(steps: Steps) -> Output:
            with seam.following(steps):
                return self._model.runner.render(window, self._recipe, steps)

        with ExitStack() as stack:
            self.task.in_window = True
            stack.callback(setattr, self.task, "in_window", False)
            stack.enter_context(self._model.rendering(self._recipe))
            if self._recipe.step_cache:
                errors = self.task.approximation.cache_error
                cache = StepCache(self._request.compute_share, self._reporter.count_cached_call, errors)
                stack.enter_context(seam.intercepted_by(cache))
            if self._recipe.journalled and self._request.previews and previews:
                previewer = Previewer(self._request.previews, render, self._handoff.preview)
                stack.enter_context(seam.intercepted_by(previewer))
            stack.enter_context(_blaming_tensors(window))
            output = render(steps)
        wait_for_stream(self._model.device)
        return output

    def _checked_frames(self, output: Output, planned: Window) -> torch.Tensor:
        count = planned.overlap + len(planned.fresh)
        return outputs.checked_frames(output, count, self._request.width, self._request.height)

    def _hand_over(self, number: int, window: WindowRequest, output: Output, carry: Carry | None) -> Carry | None:
        """Pass a window's result to the supervisor. Returns what the next one goes on from."""
        card = self._model.card
        request = self._request
        if request.format == "latents":
            self._handoff.latents(number, outputs.checked_latents(output))
            return None
        if card.sound:
            self._handoff.window(number, sound=outputs.checked_sound(output))
            return None

        pixels, carry = self._join(window, output, carry)
        if rejoins := window.window.rejoins:  # what follows goes on from these, and so will a job that rejoins this one
            carry = Carry(np.load(self._workspace.decoded_input(rejoins)), anchor=torch.empty(0))
        sound = outputs.soundtrack(output, window.window, card.motion)
        self._handoff.window(number, outputs.crop(pixels, request.width, request.height), carry, sound)
        return carry

    def _join(self, window: WindowRequest, output: Output, carry: Carry | None) -> tuple[Pixels, Carry | None]:
        """Join a window's frames to the window before. Returns those that it adds, and what the next one needs."""
        planned = window.window
        frames = self._checked_frames(output, planned)
        ends_on_picture = "last_image" in window.inputs
        if ends_on_picture:
            frames = chain.ending_on_last(frames, planned)
        motion = self._model.card.motion
        continuation = motion.continuation if motion else None
        if continuation and (planned.overlap or len(self._plan.windows) > 1):
            return chain.advance(
                frames,
                planned,
                carry,
                continuation.history,
                hold_colour=self._request.hold_colour,
                ends_on_picture=ends_on_picture,
            )
        if self._plan.cross_fades:
            return chain.cross_fade(frames, planned, carry)
        return outputs.to_pixels(frames[: len(planned.fresh)]), None


@contextmanager
def _blaming_tensors(window: WindowRequest) -> Iterator[None]:
    """Blame a model's error on the user's tensors, if there are any.

    Another attempt would fare no better.
    """
    try:
        yield
    except SHAPE_ERRORS as error:
        raise_if_device_error(error)
        names = [f"inputs.{name}" for name, path in window.inputs.items() if path.suffix == ".safetensors"]
        if not names:
            raise
        raise InvalidRequest(f"{', '.join(names)}: The model can't use it. {blame.describe(error)}") from None


def _drop_tracebacks(error: BaseException | None) -> None:
    """Free a failed job's tensors, which its tracebacks hold in a cycle. A full collection would stall other jobs."""
    while error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
