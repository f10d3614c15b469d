"""Lets a benchmark force sparse attention's density in the farm's engine, from a moment of its choice."""

import os
import sys
import threading
import time
from pathlib import Path


def force_density_on_request(request):
    """Deleting the file is the answer. A signal would be lost once Triton's compiler has set its own handlers."""
    while not request.exists():
        time.sleep(0.5)
    from bench.speed.sparse import forced_density

    forced_density().start()
    request.unlink()


if "farm_worker.engine" in sys.orig_argv:
    threading.Thread(target=force_density_on_request, args=[Path(os.environ["DENSITY_REQUEST"])], daemon=True).start()
