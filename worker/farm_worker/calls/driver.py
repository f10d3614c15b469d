"""Whether torch's build can use a GPU that it counts. It counts by NVML, which answers even where CUDA won't start."""

import torch

CUDA_12_BUILD = "pip install --force-reinstall torch=={version} --index-url https://download.pytorch.org/whl/cu126"
LEAST_DRIVERS = {"12": 525, "13": 580}
"""For each major version of CUDA."""


def find_fault(index: int) -> str | None:
    """Run one kernel. If that fails, say why and what to do."""
    try:
        (torch.ones(1, device=torch.device("cuda", index)) + 1).item()
    except RuntimeError as error:
        return _explain(str(error))
    return None


def _explain(error: str) -> str | None:
    if "out of memory" in error:
        return None  # CUDA works, and another program may yet let go of the card
    build = f"torch {torch.__version__}"
    install = CUDA_12_BUILD.format(version=torch.__version__.partition("+")[0])
    cuda_major = (torch.version.cuda or "").partition(".")[0]
    if "too old" in error or "driver version is insufficient" in error:
        least = LEAST_DRIVERS.get(cuda_major)
        upgrade = f"Install driver {least} or newer" if least else "Install a newer driver"
        remedy = f"{upgrade}." if cuda_major == "12" else f"{upgrade}, or a build for CUDA 12: {install}"
        return f"The NVIDIA driver is too old for {build}, which uses CUDA {torch.version.cuda}. {remedy}"
    if "no kernel image" in error:
        return (
            f"{build} has no kernels for this GPU. For a Blackwell or later card, install PyPI's build. "
            f"For one older than Turing: {install}"
        )
    cause = error.partition("\n")[0].rstrip(".")
    return f"{build} can't start the GPU: {cause}. See whether `nvidia-smi` works, and restart after a driver's update."
