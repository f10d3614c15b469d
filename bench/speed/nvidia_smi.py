"""Readings from the GPU's driver. On a machine without one, each is 1."""

import shutil
import subprocess
from contextlib import contextmanager

HAS_GPU = bool(shutil.which("nvidia-smi"))


def used_mb():
    return int(subprocess.check_output(_query("memory.used")))


@contextmanager
def utilisation():
    """Gives a list, which is filled at the end with how busy the GPU was, in percent, ten times a second."""
    readings = []
    with subprocess.Popen(_query("utilization.gpu", "-lms", "100"), stdout=subprocess.PIPE) as sampler:
        try:
            yield readings
        finally:
            sampler.terminate()
        readings.extend(map(float, sampler.stdout.read().split()))


def _query(field, *flags):
    if not HAS_GPU:
        return ["echo", "1"]
    return ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits", *flags]
