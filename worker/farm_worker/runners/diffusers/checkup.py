"""Says whether this machine's GPU and kernels are fit to render, as one line of JSON for each check."""

import json
import shutil

import torch

from farm_worker.speed import kernels


def say(check: str, ok: bool | None, detail: str, remedy: str | None = None) -> None:
    print(json.dumps({"check": check, "ok": ok, "detail": detail, "remedy": None if ok else remedy}), flush=True)


def check_gpu(device: torch.device) -> None:
    card, (free, total) = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info(device)
    works = bool(torch.ones(8, 8, device=device).matrix_power(2).sum() == 512)
    detail = f"{card.name}, with {free / 2**30:.0f} of {total / 2**30:.0f} GiB free."
    say(f"GPU {device.index}", works, detail, "Its arithmetic is wrong. Check the driver and the card.")


def check_kernels(device: torch.device) -> None:
    compiler = shutil.which("gcc") or shutil.which("clang")
    say("Compiler", bool(compiler), compiler or "Triton needs a C compiler.", "Install gcc, or models run uncompiled.")
    if kernels.is_hopper(device):
        fault = kernels.flash_fault(device)
        say(
            "Attention",
            not fault,
            fault or "FlashAttention-3 works.",
            "Install a fa3-fwd that was built for this torch and CUDA.",
        )
    else:
        say("Attention", True, "Torch's own. FlashAttention-3 is for Hopper GPUs.")
    say("FP8", kernels.has_fp8(device) or None, "`fast` uses it on Ada, Hopper and later GPUs.")


if __name__ == "__main__":
    devices = [torch.device("cuda", number) for number in range(torch.cuda.device_count())]
    for gpu in devices:
        check_gpu(gpu)
    if devices:
        check_kernels(devices[0])
    elif shutil.which("nvidia-smi"):
        say(
            "GPU",
            False,
            f"torch {torch.__version__} sees no GPU.",
            "Install a CUDA build of torch that suits the driver.",
        )
    else:
        say("GPU", None, "There is none, so workers render on the CPU.", "Large models need an NVIDIA GPU.")
