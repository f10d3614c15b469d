"""Asks NVIDIA's tool about this machine's GPUs, for processes that don't load torch."""

import subprocess


def query(field: str) -> list[str]:
    """One value for each GPU. There are none if the tool is absent or fails."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def largest_gpu_bytes() -> int:
    return max((int(mebibytes) for mebibytes in query("memory.total") if mebibytes.isdigit()), default=0) * 2**20
