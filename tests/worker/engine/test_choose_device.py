"""GPUs as people have them: old drivers, old cards, AMD's, and no way to compile. CUDA's answers are played."""

import json
import sysconfig
from types import SimpleNamespace

import pytest
import torch

from farm.spec.errors import SetupError
from farm_worker.calls.device import half_dtype, nvidia_capability
from farm_worker.engine.choose_device import choose_device
from farm_worker.protocol import Configure
from farm_worker.runners.diffusers import checkup
from farm_worker.speed import attention, fp8

GPU = torch.device("cuda", 0)
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"
OLD_CARD = "CUDA error: no kernel image is available for execution on the device"


def settings(device):
    return Configure(device, gpu=0, compile="auto", max_batch=1, journal_seconds=1)


@pytest.fixture
def card(monkeypatch):
    """One GPU, which torch counts whether or not its first kernel raises `error`."""
    played = SimpleNamespace(name="Card", total_memory=2**34, capability=(8, 9), gcnArchName="", error=None)

    def ones(*size, device):
        if played.error:
            raise RuntimeError(played.error)
        return torch.zeros(*size)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: played)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: played.capability)
    return played


@pytest.mark.parametrize(("error", "remedy"), [(OLD_DRIVER, "driver 580 or newer"), (OLD_CARD, "whl/cu126")])
def test_a_gpu_that_torch_counts_but_cant_use_is_named_with_its_remedy(card, capsys, error, remedy):
    card.error = error
    with pytest.raises(SetupError, match=remedy):
        choose_device(settings("cuda"))
    device, hello = choose_device(settings("auto"))
    assert device.type == "cpu"
    assert remedy in hello.notes[0]
    checkup.main()
    finding = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert finding["ok"] is False
    assert remedy in finding["remedy"]


def test_a_gpu_that_another_program_has_filled_is_still_chosen(card):
    card.error = "CUDA error: out of memory"
    assert choose_device(settings("cuda"))[0] == GPU


@pytest.mark.parametrize("missing", ["Python.h", "C compiler"])
def test_what_triton_lacks_is_named_by_the_worker_and_the_doctor(card, capsys, monkeypatch, tmp_path, missing):
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    monkeypatch.setenv("CC", "sh" if missing == "Python.h" else "absent-compiler")
    assert missing in choose_device(settings("auto"))[1].notes[0]
    checkup.check_compiler()
    assert missing in json.loads(capsys.readouterr().out)["remedy"]

    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("CC", "sh")
    assert choose_device(settings("auto"))[1].notes == ()


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_a_card_from_before_ampere_computes_in_float16(card, capability, dtype):
    card.capability = capability
    assert half_dtype(GPU) == dtype


@pytest.mark.parametrize(
    ("architecture", "capability", "dtype"),
    [("gfx942:sramecc+", (9, 4), torch.bfloat16), ("gfx1030", (10, 3), torch.float16)],
)
def test_amds_numbers_are_not_read_as_nvidias(card, monkeypatch, architecture, capability, dtype):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    card.gcnArchName = architecture
    card.capability = capability
    assert nvidia_capability(GPU) == (0, 0)
    assert not fp8.runs_on(GPU)
    assert not any(kernel.runs_on(GPU) for kernel in attention.KERNELS.values())
    assert half_dtype(GPU) == dtype
