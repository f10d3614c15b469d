"""What `farm api` runs: gunicorn. The app is imported only after gevent has patched each process."""

import gc
import sys

from gunicorn.app.wsgiapp import run

from farm.server.settings import Settings, load
from farm_api import connections

settings = load(Settings)
host = f"[{settings.host}]" if ":" in settings.host else settings.host
sys.argv = [
    "gunicorn",
    f"--bind={host}:{settings.port}",
    f"--workers={settings.api_processes}",
    "--worker-class=farm_api.gunicorn_worker.Worker",
    f"--worker-connections={connections.capacity()}",
    "--graceful-timeout=2",
    "--keep-alive=75",
    "--log-level=warning",
    "--no-control-socket",
    "farm_api.app:serve()",
]
connections.raise_descriptor_limit()
# Each process inherits this. Collections took a third of a large batch's time, and a quarter of the imports'.
gc.set_threshold(50_000)
run()
