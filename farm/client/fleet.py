"""The client's calls that look at workers and the queue, and steer them. Most need an admin's key."""

import math
from datetime import date
from pathlib import Path

from farm.client.session import Location, Session, route
from farm.spec.admin import Worker
from farm.spec.errors import FarmError
from farm.spec.fleet import Command, Invite, IssuedInvite, ModelDemand, Queue, Usage
from farm.spec.verdicts import ModelDetails


class FleetCalls(Session):
    async def workers(self) -> list[Worker]:
        return await self._list(Worker, "/v1/workers")

    async def worker(self, worker_id: str) -> Worker:
        return Worker(**await self.request("GET", route("/v1/workers/{}", worker_id)))

    async def drain(self, worker_id: str, *, wait: float = math.inf) -> Command:
        """Have a worker finish its jobs and take no more."""
        return await self._command(worker_id, "drain", wait)

    async def sleep(self, worker_id: str, *, wait: float = math.inf) -> Command:
        """Have a worker hand its jobs back and free its GPU."""
        return await self._command(worker_id, "sleep", wait)

    async def wake(self, worker_id: str, *, wait: float = math.inf) -> Command:
        """Undo `drain` and `sleep`."""
        return await self._command(worker_id, "wake", wait)

    async def preload(self, worker_id: str, model: str, *, wait: float = math.inf) -> Command:
        return await self._command(worker_id, "preload", wait, {"model": model})

    async def unload(self, worker_id: str, model: str, *, wait: float = math.inf) -> Command:
        return await self._command(worker_id, "unload", wait, {"model": model})

    async def start_profile(self, worker_id: str) -> Command:
        return await self._command(worker_id, "profile/start", math.inf)

    async def stop_profile(self, worker_id: str, path: Location | None = None) -> Command:
        """End a recording. With a path, the trace is saved there."""
        command = await self._command(worker_id, "profile/stop", math.inf)
        if path and command.trace_url:
            await self._download(command.trace_url, Path(path))
        return command

    async def _command(self, worker_id: str, action: str, wait: float, body: dict[str, str] | None = None) -> Command:
        """Give a command and wait for it. It is still `pending` if `wait` seconds were not enough."""
        worker_path = route("/v1/workers/{}", worker_id)
        command = Command(**await self.request("POST", f"{worker_path}/{action}", json=body))
        if command.status == "pending" and wait > 0:
            command = await self._wait_until(
                route("/v1/commands/{}", command.id),
                Command,
                lambda reading: reading.status != "pending",
                timeout=wait,
                outage_seconds=self._retry_seconds,
            )
        if command.status == "failed":
            raise FarmError(f"{worker_id} could not {command.action}: {command.error}", code="command_failed")
        return command

    async def invite(
        self, name: str, *, host: str | None = None, s3_access_key: str | None = None, s3_secret_key: str | None = None
    ) -> IssuedInvite:
        """Make credentials by which another machine's workers join."""
        body = {"name": name, "host": host, "s3_access_key": s3_access_key, "s3_secret_key": s3_secret_key}
        return IssuedInvite(**await self.request("POST", "/v1/invites", json=body))

    async def invites(self) -> list[Invite]:
        return await self._list(Invite, "/v1/invites")

    async def revoke_invite(self, invite_id: str) -> None:
        await self.request("DELETE", route("/v1/invites/{}", invite_id))

    async def model(self, name: str) -> ModelDetails:
        """Get a model, with the verdicts on its speed-ups."""
        return ModelDetails(**await self.request("GET", route("/v1/models/{}", name)))

    async def pause_model(self, name: str) -> ModelDemand:
        """Start no more of a model's jobs. They are still accepted."""
        return ModelDemand(**await self._post(route("/v1/models/{}/pause", name)))

    async def resume_model(self, name: str) -> ModelDemand:
        return ModelDemand(**await self._post(route("/v1/models/{}/resume", name)))

    async def queue(self) -> Queue:
        return Queue(**await self.request("GET", "/v1/queue"))

    async def usage(self, since: date | None = None, until: date | None = None) -> list[Usage]:
        """GPU time by account, model and day. By default, of the last 30 days."""
        return await self._list(Usage, "/v1/usage", since=since, until=until)
