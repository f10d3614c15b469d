"""One attempt inside the engine: its windows, each a call of the stock pipeline."""

import hashlib
import json
import time
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from typing import Any

import diffusers
import numpy as np
import structlog
import torch
import transformers

from farm.spec.errors import InvalidRequest
from farm.spec.job import Metrics
from farm.spec.plan import Window, make_plan
from farm_worker.calls import faults, seam
from farm_worker.calls.job_thread import JobThread
from farm_worker.calls.journal import Journal, read_chunks
from farm_worker.calls.steps import Steps
from farm_worker.calls.task import Setting, Task
from farm_worker.engine.render import arguments, chain, frames
from farm_worker.engine.render.chain import Carry
from farm_worker.engine.render.handoff import Handoff
from farm_worker.engine.render.previews import Previewer
from farm_worker.engine.render.tracker import Tracker
from farm_worker.protocol import Configure, Ended, Sender, Start, Stepped
from farm_worker.runners.diffusers import calling
from farm_worker.runners.diffusers.resident import Resident
from farm_worker.sharing import Sharing, sharing_of
from farm_worker.speed.step_cache import StepCache

# Less the build tag, such as +cu130: workers on other hardware may take over.
LIBRARIES = [library.__version__.partition("+")[0] for library in (torch, diffusers, transformers)]
REPORT_SECONDS = 0.1
log = structlog.get_logger()


class RenderJob:
    def __init__(self, start: Start, resident: Resident, config: Configure, writer: Executor, send: Sender) -> None:
        self._start, self._request, self._resident, self._send = start, start.request, resident, send
        self.model = start.request.model
        self.workspace = start.workspace
        self._plan = make_plan(start.request, resident.card)
        self._continuation = resident.card.motion.continuation if resident.card.motion else None
        self._handoff = Handoff(start.attempt_id, start.workspace, writer, send)
        self._tracker = Tracker(self._plan, start.first_part, self._report, lambda: self.task.replayed, self._settle)
        self._caches: list[StepCache] = []
        self._peak_mb, self._reported_at, self._company = 0, 0.0, 0
        # A model that is offloaded for one job's sake runs as it was loaded.
        stock = resident.model.placement.offloads(start.memory_mode)
        setting = Setting("exact" if stock else start.request.quality, start.loras)
        changes_model = resident.model.needs_solitude(setting, start.memory_mode)
        self._sharing = sharing_of(
            setting.quality, start.memory_mode, resident.card.abilities, changes_model=changes_model
        )
        alone = self._sharing is Sharing.ALONE
        journal = Journal(resident.device, config.journal_seconds)
        self.task = Task(JobThread(self._run, resident.device), journal, setting, start.precedence, alone)
        resident.loop.tasks.append(self.task)

    def stop(self) -> None:
        self._resident.loop.stop(self.task)

    def close(self, ended: Ended) -> None:
        """Whatever cut the job short, the next attempt can use its journal."""
        self.task.journal.flush()
        self._report(True)
        self._handoff.end(ended)
        del self._tracker, self._caches  # they refer back to it, and a full collection may be thousands of jobs away

    def _run(self) -> None:
        workspace, windows, first = self._start.workspace, len(self._plan.windows), self._start.first_part
        if self._request.generator_device == "cuda" and self._resident.device.type != "cuda":
            raise InvalidRequest("generator_device: This worker has no GPU. Use cpu.")
        self._tracker.begin()
        carry = Carry.load(workspace.carry(first - 1)) if first % windows else None
        for part in range(first, self._plan.parts):
            seam.pause(until=partial(self._handoff.has_room, part))
            carry = self._render(part, carry if part % windows else self._opening())
        self._tracker.enter(None)

    def _opening(self) -> Carry | None:
        """The input is on disk only if this attempt has an output to begin."""
        return Carry(np.load(self._start.workspace.opening(self._plan.opening))) if self._plan.opening else None

    def _render(self, part: int, carry: Carry | None) -> Carry | None:
        self._tracker.enter("preparing")
        result = self._call(part, carry)
        self._tracker.enter(None)
        if self._request.format == "latents":
            self._handoff.latents(part, frames.latents_of(result))
        elif sound := self._resident.card.sound:
            self._handoff.window(part, None, None, frames.sound_of(result, sound.sample_rate))
        else:
            carry = self._hand_over_frames(part, self._plan.window(part), result, carry)
        self.task.journal.open(iter(()), None)
        self._tracker.finish_part()
        return carry

    def _hand_over_frames(self, part: int, window: Window, result: Any, carry: Carry | None) -> Carry | None:
        request, made = self._request, frames.frames_of(result)
        frames.check(result, made, window.overlap + len(window.fresh), request.width, request.height)
        if "last_image" in request.inputs and window is self._plan.windows[-1]:
            made, carry = chain.ending_on_last(made, window), carry and Carry(carry.tail)  # whose look is meant
        if self._continuation and (window.overlap or len(self._plan.windows) > 1):
            pixels, carry = chain.advance(made, window, carry, self._continuation.history)
        else:
            pixels, carry = frames.to_pixels(made[: len(window.fresh)]), None
        sound = frames.soundtrack(result, window, self._resident.card.motion, self._resident.sound_rate)
        self._handoff.window(part, frames.crop(pixels, request.width, request.height), carry, sound)
        return carry

    def _call(self, part: int, carry: Carry | None) -> Mapping[str, Any]:
        resident, request, seed = self._resident, self._request, self._plan.seed_of(part)
        variant, inputs = arguments.choose(self._start, self._plan, part, resident, continuing=carry is not None)
        if carry:
            inputs |= chain.conditioning(carry, self._plan.window(part), self._continuation)
        given = arguments.plain_arguments(self._start, self._plan, part, resident)
        given = {name: value for name, value in given.items() if name in variant.arguments}
        # Diffusers' block caches need to see every call.
        skippable = resident.card.abilities.resumes and not (resident.block_cached and request.quality == "fast")
        if skippable:
            self._open_journal(part, [given, seed, request.generator_device, request.compute_share])

        with ExitStack() as stack:
            parts = stack.enter_context(
                resident.model.lent(self.task.setting, self._start.memory_mode, request.quality)
            )

            def run(steps: Steps) -> Mapping[str, Any]:
                torch.manual_seed(seed)
                generator = torch.Generator(request.generator_device).manual_seed(seed)
                return calling.call(variant.pipeline, given | inputs | {"generator": generator}, steps.bar, **parts)

            steps = self._tracker.new_steps()
            if skippable and request.quality == "fast":
                self._caches.append(cache := StepCache(request.compute_share, steps.position))
                stack.enter_context(seam.answered_by(cache))
            if skippable and request.previews and part == 0:
                stack.enter_context(seam.answered_by(Previewer(request.previews, steps, run, self._handoff.preview)))
            with arguments.blaming_tensors(self._start):
                result = run(steps)
        faults.wait_for_stream(resident.device)
        return result

    def _open_journal(self, part: int, call: list[Any]) -> None:
        loras = [(file.sha256, file.scale, file.expert) for file in self._start.loras]
        identity = [self._resident.card.revision, LIBRARIES, loras, part, *call]
        header = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        earlier = read_chunks(self._start.workspace.replays() if part == self._start.first_part else {}, header)
        self.task.journal.open(earlier, partial(self._handoff.chunk, part, header))

    def _settle(self) -> None:
        """A job that has the GPU to itself loses nothing by waiting for it, and its stages are timed truly."""
        if len(self._resident.loop.tasks) == 1:
            faults.wait_for_stream(self._resident.device)

    def _report(self, always: bool) -> None:
        task, resident = self.task, self._resident
        batch_size = min(
            (resident.pace.batch_size(size) for size in task.sizes if resident.pace.knows(size)), default=0
        )
        if not always and batch_size == self._company and time.monotonic() - self._reported_at < REPORT_SECONDS:
            return
        self._company, self._reported_at = batch_size, time.monotonic()
        self._peak_mb = max(self._peak_mb, resident.model.placement.peak_mb() if always else 0)
        metrics = Metrics(
            stage_seconds={stage: round(seconds, 3) for stage, seconds in self._tracker.seconds.items()},
            peak_memory_mb=self._peak_mb,
            computed_calls=task.computed,
            replayed_calls=task.replayed,
            cached_calls=sum(cache.hits for cache in self._caches),
            max_batch=task.max_batch,
            compiled=resident.model.accelerator.compiled and task.setting.quality != "exact",
        )
        self._send(
            Stepped(self._start.attempt_id, progress := self._tracker.progress(), metrics, batch_size, self._sharing)
        )
        if progress.stage == "denoising" and not task.sizes:
            log.info("denoising", job=self._start.attempt_id.rpartition("-")[0])
