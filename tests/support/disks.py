"""Small disks that can really be filled. They are tmpfs mounts, which only some users may make."""

import shutil
import subprocess
from contextlib import contextmanager, suppress


class CannotMount(Exception):
    pass


class SmallDisk:
    def __init__(self, path):
        self.path = path
        self._filler = path / "filler"

    def fill(self, leave=0):
        """Take all but `leave` bytes of what is free, as another program might."""
        self.free()
        size = shutil.disk_usage(self.path).free - leave
        with suppress(OSError):  # something else may be writing too
            self._filler.write_bytes(bytes(max(0, size)))

    def free(self):
        self._filler.unlink(missing_ok=True)


@contextmanager
def small_disk(path, size):
    path.mkdir(exist_ok=True)
    try:
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", path], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise CannotMount("This user may not mount a tmpfs.") from error
    try:
        yield SmallDisk(path)
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)
