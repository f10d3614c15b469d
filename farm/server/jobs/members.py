"""Lets the jobs of a batch take one another's outputs, as `@NAME`."""

from collections.abc import Sequence

from farm.spec.errors import suggest
from farm.spec.request import JobRequest, param_of
from farm.spec.sources import MEMBER, member_named, with_member_replaced
from farm.spec.values import refused


class Members:
    """It is given the batch's requests in order, each to `complete` and then, if it has a name, to `add`."""

    def __init__(self, requests: Sequence[JobRequest]) -> None:
        self._job_ids: dict[str, str] = {}
        self._shared_names: set[str] = set()
        names = {request.name for request in requests if request.name}
        filtered = (request.inputs.get("video", "") for request in requests if _has_no_prompt(request))
        self._filtered_names = {member_named(source, names) for source in filtered} - {None}

    def complete(self, request: JobRequest) -> JobRequest:
        """Put ids in place of names. A video that a later member filters is lossless, unless it says otherwise."""
        named = {name: source for name, source in request.sources.items() if source.startswith(MEMBER)}
        if named:
            request = request.with_sources({name: self._find(name, source) for name, source in named.items()})
        if request.name in self._filtered_names and not (request.format or request.crf):
            request = request.model_copy(update={"format": "frames"})
        return request

    def add(self, name: str, job_id: str) -> None:
        if name in self._job_ids:
            self._shared_names.add(name)
        self._job_ids[name] = job_id

    def _find(self, input_name: str, source: str) -> str:
        name = member_named(source, self._job_ids)
        if name is None:
            known = suggest(source[1:], self._job_ids) if self._job_ids else "Give a job's id instead."
            raise refused(param_of(input_name), f"No earlier job of this batch has that name. {known}")
        if name in self._shared_names:
            raise refused(param_of(input_name), "Several earlier jobs have that name. Give each its own.")
        return with_member_replaced(source, self._job_ids)


def _has_no_prompt(request: JobRequest) -> bool:
    """Whether it is a filter's job, as far as can be told before its model has a card."""
    return request.prompt is None and not request.scenes
