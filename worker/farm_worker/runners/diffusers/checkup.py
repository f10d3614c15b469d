"""Says whether this machine's GPU and kernels are fit to render, as one line of JSON for each check."""

import json
import shutil

import torch

from farm_worker.calls.device import find_arithmetic_fault
from farm_worker.speed import attention, fp8


def report(check: str, detail: str, *, ok: bool | None, remedy: str | None = None) -> None:
    """`ok` is None for what is neither good nor bad."""
    print(
        json.dumps({"check": check, "ok": ok, "detail": detail, "remedy": None if ok else remedy}),
        flush=True,
    )


def check_gpu(device: torch.device) -> None:
    name = torch.cuda.get_device_properties(device).name
    free, total = torch.cuda.mem_get_info(device)
    fault = find_arithmetic_fault(device)
    detail = f"{name}, with {free / 2**30:.0f} of {total / 2**30:.0f} GiB free."
    report(f"GPU {device.index}", detail, ok=fault is None, remedy=fault)


def check_compiler() -> None:
    compiler = shutil.which("gcc") or shutil.which("clang")
    detail = compiler or "Triton needs a C compiler."
    report("Compiler", detail, ok=bool(compiler), remedy="Install gcc, or models run uncompiled.")


def check_attention(device: torch.device) -> None:
    kernels = {name: kernel for name, kernel in attention.KERNELS.items() if kernel.runs_on(device)}
    for name, kernel in kernels.items():
        fault = attention.find_kernel_fault(name, device)
        report("Attention", fault or f"{name} works.", ok=fault is None, remedy=kernel.remedy)
    if not kernels:
        report(
            "Attention",
            f"Torch's own. This GPU can't run {' or '.join(attention.KERNELS)}.",
            ok=True,
        )


def report_no_gpu() -> None:
    if shutil.which("nvidia-smi"):
        remedy = "Install a CUDA build of torch that suits the driver."
        report("GPU", f"torch {torch.__version__} sees no GPU.", ok=False, remedy=remedy)
    else:
        report(
            "GPU",
            "There is none, so workers render on the CPU.",
            ok=None,
            remedy="Large models need an NVIDIA GPU.",
        )


def main() -> None:
    devices = [torch.device("cuda", number) for number in range(torch.cuda.device_count())]
    if not devices:
        report_no_gpu()
        return
    for device in devices:
        check_gpu(device)
    check_compiler()
    check_attention(devices[0])
    report(
        "FP8",
        "`fast` uses it on Ada, Hopper and later GPUs.",
        ok=fp8.runs_on(devices[0]) or None,
    )


if __name__ == "__main__":
    main()
