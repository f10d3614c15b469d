"""Has each of a job's inputs converted by a decoder process, in an order that lets them agree in size."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from farm.server.storage.formats import kind_of
from farm.spec.card import Card
from farm.spec.plan import Plan
from farm.spec.request import JobRequest, param_of
from farm.spec.source_fit import Measured, reading_rate
from farm.spec.values import refused
from farm_worker.media.conversion import Conversion, MainPicture
from farm_worker.media.decoders.pool import DECODERS, Result
from farm_worker.media.decoders.watcher import DecoderFailed
from farm_worker.media.excerpts import Excerpts
from farm_worker.workspace import Workspace


class InputReader:
    def __init__(
        self,
        request: JobRequest,
        plan: Plan,
        card: Card,
        workspace: Workspace,
        *,
        account: int,
        check: Callable[[], None],
    ) -> None:
        """`check` is called many times a second, and may raise to stop the decoding."""
        self._request = request
        self._plan = plan
        self._card = card
        self._conversion = partial(Conversion, request, plan, card, workspace)
        self._excerpts = partial(Excerpts, request, plan, card, workspace)
        self._excerpted: list[Excerpts] = []
        self._excerpt_hashes: dict[int, dict[str, str]] = {}
        self._account = account
        self._check = check
        self._main: MainPicture | None = None

    @property
    def rendered_size(self) -> tuple[int | None, int | None]:
        return self._plan.width, self._plan.height

    @property
    def names(self) -> list[str]:
        """The inputs in the order to read them: the main picture may set the size, and a mask is checked against it."""

        def order(name: str) -> tuple[bool, bool, str]:
            is_mask = kind_of(name, self._card) == "mask"
            is_secondary = name not in ("image", "video")
            return is_mask, is_secondary, name

        return sorted(self._request.sources, key=order)

    def take(self, name: str, path: Path) -> None:
        """Put an input in the workspace, in the form that the engine reads. The file is used up.

        One that the plan takes in excerpts is only checked, and must stay for `write_excerpts`.
        """
        if name in self._plan.excerpted:
            self._main = self._in_decoder(name, self._excerpts(name, path, self._main).run)
            self._excerpted.append(self._excerpts(name, path, self._main))
        else:
            self._main = self._in_decoder(name, self._conversion(name, path, self._main).run)

    def write_excerpts(self, number: int) -> None:
        """Put a window's stretch of each such input in the workspace."""
        self._excerpt_hashes[number] = self._each_excerpt(Excerpts.write, number)

    def excerpt_hashes(self, number: int) -> dict[str, str]:
        """By input, a hash of a window's stretch of it. One that was written isn't decoded again."""
        if number not in self._excerpt_hashes:
            self._excerpt_hashes[number] = self._each_excerpt(Excerpts.hash, number)
        return self._excerpt_hashes[number]

    def _each_excerpt(self, task: Callable[[Excerpts, int], str], number: int) -> dict[str, str]:
        return {each.name: self._in_decoder(each.name, partial(task, each, number)) for each in self._excerpted}

    def measure(self, name: str, path: Path) -> Measured:
        zip_rate = reading_rate(self._request, self._card)
        return self._in_decoder(name, partial(self._conversion(name, path, None).measure, zip_rate))

    def _in_decoder(self, name: str, task: Callable[[], Result]) -> Result:
        try:
            return DECODERS.run(task, self._account, self._check)
        except DecoderFailed as error:
            raise refused(param_of(name), error.message) from None
