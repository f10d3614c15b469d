"""Says whether this machine's GPU and kernels are fit to render, as one line of JSON for each check."""

import json
import shutil
from importlib import import_module
from importlib.util import find_spec

import torch

from farm.host import compiler, packages
from farm_worker.calls import driver
from farm_worker.calls.device import find_arithmetic_fault, half_dtype
from farm_worker.speed import attention, fp8


def report(check: str, detail: str, *, ok: bool | None, remedy: str | None = None) -> None:
    """`ok` is None for what is neither good nor bad."""
    print(json.dumps({"check": check, "ok": ok, "detail": detail, "remedy": None if ok else remedy}), flush=True)


def check_gpu(device: torch.device) -> bool:
    """Returns whether CUDA starts on it."""
    check = f"GPU {device.index}"
    if fault := driver.find_fault(device.index):
        report(check, "It can't be used.", ok=False, remedy=fault)
        return False
    name = torch.cuda.get_device_properties(device).name
    free, total = torch.cuda.mem_get_info(device)
    fault = find_arithmetic_fault(device)
    report(check, f"{name}, with {free / 2**30:.0f} of {total / 2**30:.0f} GiB free.", ok=fault is None, remedy=fault)
    return True


def check_precision(device: torch.device) -> None:
    if half_dtype(device) == torch.float16:
        remedy = "If a model's jobs fail with values that aren't finite, add it with --set dtype=float32."
        report("Precision", "This GPU is too old for bfloat16, so models load in float16.", ok=None, remedy=remedy)


def check_compiler() -> None:
    fault = compiler.find_fault()
    detail = "Triton can't build, so models run uncompiled." if fault else "A C compiler and Python.h are here."
    report("Compiler", detail, ok=fault is None, remedy=fault)


def check_attention(device: torch.device) -> None:
    kernels = {name: kernel for name, kernel in attention.KERNELS.items() if kernel.runs_on(device)}
    for name, kernel in kernels.items():
        fault = attention.find_kernel_fault(name, device)
        report("Attention", fault or f"{name} works.", ok=fault is None, remedy=kernel.remedy)
    if not kernels:
        report("Attention", f"Torch's own. This GPU can't run {' or '.join(attention.KERNELS)}.", ok=True)


def check_torchvision() -> None:
    """A torchvision that was built for another torch breaks transformers, and so every model."""
    if not find_spec("torchvision"):
        detail = "It is not installed. Qwen-Image-Edit, FLUX.2 [dev] and a few others need it."
        report("torchvision", detail, ok=None, remedy=packages.TORCHVISION.install)
        return
    try:
        version = import_module("torchvision").__version__
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        remedy = f"Install the one made for torch {torch.__version__}, from the same index, or uninstall it."
        report("torchvision", f"It can't be imported: {error}", ok=False, remedy=remedy)
    else:
        report("torchvision", f"{version} is installed.", ok=True)


def report_no_gpu() -> None:
    if shutil.which("nvidia-smi"):
        remedy = "Install a CUDA build of torch that suits the driver."
        report("GPU", f"torch {torch.__version__} sees no GPU.", ok=False, remedy=remedy)
    else:
        remedy = "Large models need an NVIDIA GPU."
        report("GPU", "There is none, so workers render on the CPU.", ok=None, remedy=remedy)


def main() -> None:
    check_torchvision()
    devices = [torch.device("cuda", number) for number in range(torch.cuda.device_count())]
    if not devices:
        report_no_gpu()
    working = [device for device in devices if check_gpu(device)]
    if not working:
        return
    check_precision(working[0])
    check_compiler()
    check_attention(working[0])
    report("FP8", "`fast` uses it on Ada, Hopper and later GPUs.", ok=True if fp8.runs_on(working[0]) else None)


if __name__ == "__main__":
    main()
