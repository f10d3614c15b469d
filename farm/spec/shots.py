"""Cuts a request into shots, each of which is judged and planned as a request of its own would be."""

from dataclasses import dataclass
from itertools import pairwise

from farm.spec.request import SOUNDTRACK, JobRequest, picture_name


@dataclass(frozen=True)
class Shot:
    """The scenes from one cut to the next. A request with no scenes is one shot."""

    request: JobRequest
    """The job's, with only these scenes, and the inputs that its first window takes, but for `last_image`."""
    names: dict[str, str]
    """For each of those inputs, which of the job's `sources` it is."""
    scenes: range
    """Their places among the job's."""


def shots_of(request: JobRequest) -> list[Shot]:
    own_names = {name: name for name in request.inputs if name not in (SOUNDTRACK, "last_image")}
    if not request.scenes:
        return [Shot(_narrowed(request, own_names), own_names, range(1))]
    starts = [index for index, scene in enumerate(request.scenes) if index == 0 or scene.starts_afresh]
    shots = []
    for start, stop in pairwise([*starts, len(request.scenes)]):
        names = dict(own_names) if start == 0 else {}
        inputs = {name: request.inputs[name] for name in names}
        if picture := request.scenes[start].image:
            names["image"] = picture_name(start, "image")
            inputs["image"] = picture
        narrowed = request.model_copy(update={"scenes": request.scenes[start:stop], "inputs": inputs})
        shots.append(Shot(narrowed, names, range(start, stop)))
    return shots


def count_shots(request: JobRequest) -> int:
    return 1 + sum(scene.starts_afresh for scene in (request.scenes or [])[1:])


def ending_of(request: JobRequest, scene: int) -> str | None:
    """Which of the job's pictures a scene ends on, if any."""
    if request.scenes and (request.scenes[scene].last_image or request.scenes[scene].rejoin):
        return picture_name(scene, "last_image")
    is_last = not request.scenes or scene == len(request.scenes) - 1
    return "last_image" if is_last and "last_image" in request.inputs else None


def _narrowed(request: JobRequest, names: dict[str, str]) -> JobRequest:
    if len(names) == len(request.inputs):
        return request
    return request.model_copy(update={"inputs": {name: request.inputs[name] for name in names}})
