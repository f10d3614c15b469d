"""An engine's place in a group of ranks. The group forms on a thread of its own, so that calls go on meanwhile."""

import threading
from collections.abc import Callable

import structlog
import torch

from farm_worker import blame
from farm_worker.engine.helping.messages import Form, Formed
from farm_worker.speed.sequence.errors import SplitFailed
from farm_worker.speed.sequence.group import Group

log = structlog.get_logger()


class GroupMember:
    def __init__(
        self,
        form: Form,
        device: torch.device,
        on_formed: Callable[[Formed], None],
        on_wait: Callable[[], None],
    ) -> None:
        """`on_wait` is called while a call waits for another rank, and may raise to give the call up."""
        self.folder = form.folder
        self._on_wait = on_wait
        self._group: Group | None = None
        self._is_closed = False
        threading.Thread(target=self._form, args=(form, device, on_formed), name="forming", daemon=True).start()

    def group(self, patience: float) -> Group:
        """The formed group, set to wait that many seconds for a silent rank."""
        if self._group is None:
            raise SplitFailed("Its group didn't form.")
        self._group.patience = patience
        return self._group

    def close(self) -> None:
        self._is_closed = True
        if self._group:
            self._group.close()

    def _form(self, form: Form, device: torch.device, on_formed: Callable[[Formed], None]) -> None:
        try:
            self._group = Group(form.folder, form.rank, form.size, device, on_wait=self._wait)
        except (SplitFailed, RuntimeError) as error:
            if not self._is_closed:
                log.info("group_not_formed", cause=blame.describe(error))
        if self._is_closed:
            self.close()
        on_formed(Formed(form.folder, succeeded=self._group is not None))

    def _wait(self) -> None:
        if self._is_closed:
            raise SplitFailed("Its group was given up.")
        if self._group:
            self._on_wait()
