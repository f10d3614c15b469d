"""The GPUs that run one call together. Two or more divide its tokens."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import structlog

from farm_worker.calls.call import Call
from farm_worker.calls.executor import Launched
from farm_worker.engine.helping.group_member import GroupMember
from farm_worker.engine.helping.messages import Compute, ComputeShare, Form, Formed, pack, unpack
from farm_worker.engine.helping.remote import RemoteHelper, Reply
from farm_worker.engine.loaded_model import LoadedModel
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.sequence.errors import SplitFailed
from farm_worker.speed.sequence.launcher import Split

KEEP_FOLDER_SECONDS = 120
"""Torch's file store aborts its process if the folder goes just as the store is being closed."""
log = structlog.get_logger()


class TeamContext(NamedTuple):
    """What a job's teams need of its engine."""

    model: LoadedModel
    folder: Path
    """A private one, in which groups meet."""
    pulse: Callable[[], None]


class Team:
    """Making one starts to form its group, which may raise `OSError`. A team that has failed is never used again."""

    def __init__(self, context: TeamContext, helpers: Sequence[RemoteHelper], *, with_owner: bool) -> None:
        """The owner, or else the first helper, is rank 0."""
        self.helpers = helpers
        self.size = len(helpers) + with_owner
        self._context = context
        self._replies: list[Reply] = []
        self._formed: list[Formed] = []
        self._split_failed = False
        self._member: GroupMember | None = None
        self._folder: Path | None = None
        if self.size > 1:
            self._form(with_owner=with_owner)

    @property
    def is_formed(self) -> bool:
        return self.size == 1 or len(self._formed) == self.size

    @property
    def has_failed(self) -> bool:
        if self._split_failed or not all(formed.succeeded for formed in self._formed):
            return True
        return any(reply.done and reply.done.split_failed for reply in self._replies)

    @property
    def was_disturbed(self) -> bool:
        """Whether a helper has left, or had to compile for the latest call. Neither is the team's own fault."""
        return any(helper.is_gone for helper in self.helpers) or any(reply.is_compiling for reply in self._replies)

    def send(self, call: Call, recipe: Recipe, patience: float) -> bool:
        """Start a call on a team of helpers alone, and return whether it can run there."""
        if self.size == 1:
            self._replies = [self.helpers[0].ask(Compute(recipe, pack(call)))]
            return True
        split = self._context.model.executor.plan_split(call, self.size)
        if split is None or split.is_checked:  # only the owner gives verdicts
            return False
        self._ask_for_shares(call, split, patience)
        return True

    def collect(self, patience: float) -> Launched | None:
        """The answer to the call that was sent, if it comes in time."""
        try:
            done = self._replies[0].wait(patience, self._wait)
        except SplitFailed:
            return None
        if done is None or done.output is None:
            return None
        output = unpack(done.output)
        return Launched(lambda: output, done.compiled, done.attention, helped=True)

    def run(self, call: Call, split: Split, patience: float) -> Launched | None:
        """Run a call on the owner's team. Returns None if that broke."""
        assert self._member
        self._ask_for_shares(call, split, patience)
        try:
            return self._context.model.executor.launch_split(call, split, self._member.group(patience))
        except SplitFailed as failure:
            log.info("split_failed", cause=failure.cause)
            self._split_failed = True
            return None

    def close(self) -> None:
        if self._folder is None:
            return
        if self._member:
            self._member.close()
        for helper in self.helpers:
            helper.disband()
        removal = threading.Timer(KEEP_FOLDER_SECONDS, shutil.rmtree, [self._folder], {"ignore_errors": True})
        removal.daemon = True
        removal.start()

    def _form(self, *, with_owner: bool) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="group-", dir=self._context.folder))
        for rank, helper in enumerate(self.helpers, start=1 if with_owner else 0):
            helper.ask_to_form(Form(self._folder, rank, self.size), self._formed.append)
        if with_owner:
            own = Form(self._folder, 0, self.size)
            self._member = GroupMember(own, self._context.model.device, self._formed.append, self._wait)

    def _ask_for_shares(self, call: Call, split: Split, patience: float) -> None:
        order = ComputeShare(split, pack(call), patience)
        self._replies = [helper.ask(order) for helper in self.helpers]

    def _wait(self) -> None:
        self._context.pulse()
        if any(reply.is_compiling and not reply.done for reply in self._replies):
            raise SplitFailed("A helper must compile first.")
