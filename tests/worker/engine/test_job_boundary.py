"""An error ends the job that met it, with the right blame, and leaves the engine as it was."""

import errno
import gc
import resource
from unittest.mock import Mock

import pytest
import torch

from farm.models.presets import DEMO_SOURCE
from farm.spec.memory_mode import MemoryMode
from farm_worker import blame
from farm_worker.calls.journal import Journal
from farm_worker.protocol import Ended, Holding, Left, Sleep

JOB = {"prompt": "a red circle moving left", "num_inference_steps": 2}


def ending(take):
    take.finish()
    [ended] = take.reports(Ended)
    assert len(take.reports(Left)) == 1
    return ended


def places(harness):
    return [report for report in harness.reports if isinstance(report, Holding)][-1].models


def run_out_of_memory(*args, **kwargs):
    raise torch.OutOfMemoryError("CUDA out of memory")


FILES = {
    "frames": ("frames-0.npy", {}),
    "carry": ("carry-0.npz", {"seconds": 4}),
    "latents": ("latents-0.safetensors", {"format": "latents"}),
    "journal": ("chunk-0-1.safetensors", {}),
    "preview": ("preview-1.npy", {"previews": 1}),
}


@pytest.mark.parametrize("file", FILES)
def test_a_full_scratch_disk_is_the_workers_fault_whichever_file_meets_it(demo, file):
    name, request = FILES[file]
    take = demo.start(**JOB, **request)
    (take.start.workspace.path / name).symlink_to("/dev/full")
    ended = ending(take)
    assert ended.how == "unfit"
    assert "No space left" in ended.cause.message


@pytest.mark.parametrize("file", ["frames", "latents"])
def test_a_write_that_is_cut_short_keeps_its_errno(demo, monkeypatch, file):
    judge = Mock(wraps=blame.judge)
    monkeypatch.setattr(blame, "judge", judge)
    monkeypatch.setattr(Journal, "record", lambda *args: None)
    take = demo.start(**JOB, **FILES[file][1])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        take.finish()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert judge.call_args.args[0].errno == errno.EFBIG


@pytest.mark.parametrize("method", ["record", "replay", "flush"])
def test_running_out_of_memory_in_the_journal_ends_only_that_job(demo, monkeypatch, method):
    unlucky = demo.start(**JOB)
    bystander = demo.start(**JOB)
    monkeypatch.setattr(unlucky.task.journal, method, run_out_of_memory)
    assert ending(unlucky).how == "out_of_memory"
    assert ending(bystander).how == "rendered"


def test_a_model_that_cannot_come_back_to_the_device_ends_its_job_and_not_the_engine(demo, monkeypatch):
    take = demo.start(**JOB)
    demo.engine.obey(Sleep())
    move = demo.pipeline.vae.to
    with monkeypatch.context() as patch:
        patch.setattr(demo.pipeline.vae, "to", lambda to: move(to) if to == "cpu" else run_out_of_memory())
        assert ending(take).how == "out_of_memory"
    assert ending(demo.start(**JOB)).how == "rendered"


@pytest.mark.slow
def test_other_models_leave_the_device_only_while_a_job_needs_all_of_it(demo, monkeypatch):
    demo.load("other", DEMO_SOURCE)
    with monkeypatch.context() as patch:
        patch.setattr(demo.pipeline.transformer, "forward", run_out_of_memory)
        assert ending(demo.start(**JOB)).how == "out_of_memory"
    assert places(demo) == {"model": "device", "other": "device"}

    retried = demo.start(**JOB, memory_mode=MemoryMode.TILED)
    demo.run_until(lambda: retried.task.computed)
    assert places(demo) == {"model": "device", "other": "host"}
    retried.finish()
    assert places(demo) == {"model": "device", "other": "device"}
    assert not demo.pipeline.vae.use_tiling


@pytest.mark.slow
@pytest.mark.parametrize("how", ["rendered", "stopped", "errored"])
def test_a_job_that_has_ended_lets_go_of_its_tensors_with_no_collection(demo, monkeypatch, how):
    def latents():
        return sum(type(thing) is torch.Tensor and thing.ndim == 5 for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    monkeypatch.setattr(gc, "collect", lambda: 0)
    try:
        before = latents()
        take = demo.start(prompt="red", quality="fast")
        demo.run_until(lambda: take.task.computed > 5)
        assert latents() > before
        if how == "stopped":
            take.stop()
        if how == "errored":
            monkeypatch.setattr(demo.pipeline.transformer, "forward", lambda *args, **kwargs: 1 / 0)
        assert ending(take).how == how
        assert latents() == before
    finally:
        gc.enable()
