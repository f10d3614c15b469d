"""/v1/workers and /v1/commands"""

import time

from flask import Response

from farm.server.fleet import commands, workers
from farm.server.models import registry
from farm.spec.admin import Worker
from farm.spec.fleet import Action, Command, WhichModel
from farm.spec.values import Value
from farm_api.auth import keyed
from farm_api.context import caller, farm, reply
from farm_api.job_reads import reserve_wait
from farm_api.params import ById, PreferWait

POLL_SECONDS = 0.1

routes = keyed("workers", admin=True)


class Workers(Value):
    data: list[Worker]


class Commands(Value):
    data: list[Command]


def _command(command_id: str, wait: float) -> Command:
    reserve_wait(wait)
    deadline = time.monotonic() + wait
    while True:
        with farm().db.read() as tx:
            row = commands.get(tx, command_id)
        if row.finished_at or time.monotonic() >= deadline:
            return commands.shown(row, farm().bucket, farm().settings.link_seconds)
        time.sleep(POLL_SECONDS)


def _give(path: ById, header: PreferWait, action: Action, model: str | None = None) -> Response:
    reserve_wait(header.seconds)
    with farm().db.begin() as tx:
        worker = workers.get(tx, path.id)
        known_model = registry.get(tx, model).name if model else None
        command_id = commands.give(tx, caller().account_id, worker.id, action, known_model)
    farm().bus.recheck_leases(path.id)
    return reply(_command(command_id, header.seconds), 202)


@routes.get("/workers", responses={200: Workers})
def list_workers() -> Response:
    """List the live workers (admin)"""
    with farm().db.read() as tx:
        return reply(Workers(data=workers.live(tx)))


@routes.get("/workers/<id>", responses={200: Worker})
def get_worker(path: ById) -> Response:
    """Read a live worker (admin)"""
    with farm().db.read() as tx:
        return reply(workers.get(tx, path.id))


@routes.post("/workers/<id>/drain", responses={202: Command})
def drain_worker(path: ById, header: PreferWait) -> Response:
    """Have a worker finish its jobs and take no more (admin)"""
    return _give(path, header, "drain")


@routes.post("/workers/<id>/sleep", responses={202: Command})
def sleep_worker(path: ById, header: PreferWait) -> Response:
    """Have a worker hand its jobs back and free its GPU (admin)"""
    return _give(path, header, "sleep")


@routes.post("/workers/<id>/wake", responses={202: Command})
def wake_worker(path: ById, header: PreferWait) -> Response:
    """Put a drained or sleeping worker back to work (admin)"""
    return _give(path, header, "wake")


@routes.post("/workers/<id>/preload", responses={202: Command})
def preload_model(path: ById, header: PreferWait, body: WhichModel) -> Response:
    """Have a worker load a model, once its present jobs are done (admin)"""
    return _give(path, header, "preload", body.model)


@routes.post("/workers/<id>/unload", responses={202: Command})
def unload_model(path: ById, header: PreferWait, body: WhichModel) -> Response:
    """Have a worker drop a model, until a job needs it again (admin)"""
    return _give(path, header, "unload", body.model)


@routes.post("/workers/<id>/profile/start", responses={202: Command})
def start_profile(path: ById, header: PreferWait) -> Response:
    """Start the torch profiler (admin)"""
    return _give(path, header, "start_profile")


@routes.post("/workers/<id>/profile/stop", responses={202: Command})
def stop_profile(path: ById, header: PreferWait) -> Response:
    """Stop the torch profiler and store its trace (admin)"""
    return _give(path, header, "stop_profile")


@routes.get("/workers/<id>/commands", responses={200: Commands})
def list_commands(path: ById) -> Response:
    """List a worker's latest commands, newest first (admin)"""
    with farm().db.read() as tx:
        rows = commands.latest(tx, path.id)
    return reply(Commands(data=[commands.shown(row, farm().bucket, farm().settings.link_seconds) for row in rows]))


@routes.get("/commands/<id>", responses={200: Command})
def get_command(path: ById, header: PreferWait) -> Response:
    """Read a command (admin)"""
    return reply(_command(path.id, header.seconds))
