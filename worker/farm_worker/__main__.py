"""What `farm worker` runs."""

import os
import sys

from farm.server.startup import importing

with importing():
    import structlog

    from farm.server.logs import configure_logs
    from farm.server.services import Services
    from farm.server.settings import Settings, load
    from farm.spec.errors import SetupError
    from farm_worker.supervisor.health.spool import engine_socket, open_spool
    from farm_worker.supervisor.supervisor import Supervisor

configure_logs("worker")
status = 1
try:
    services = Services.connect(load(Settings))
    services.check()
    with open_spool() as spool, engine_socket(spool) as socket:
        Supervisor(services, spool, socket, gpu=int(sys.argv[1])).run()
    status = 0
except SetupError as error:
    print(f"Error: {error.message}", file=sys.stderr, flush=True)
except Exception:  # noqa: BLE001 - the process boundary
    structlog.get_logger().exception("worker_failed")
# An ordinary exit would wait for threads that are stuck on a dead service.
os._exit(status)
