"""Judges each scene's pictures and negative prompt by the rules for a request's own, and blames the scene."""

from collections.abc import Callable
from dataclasses import dataclass

from farm.spec.card import Card
from farm.spec.errors import InvalidRequest
from farm.spec.request import SOUNDTRACK, JobRequest, param_of, rejoin_name
from farm.spec.shots import Shot, ending_of, shots_of
from farm.spec.values import refused


@dataclass(frozen=True)
class SceneRequest:
    """What the model is asked for in one scene, as a request with no soundtrack and no other scenes."""

    request: JobRequest
    params: dict[str, str]
    """Where the job gives a field of that request, if not under the same name."""

    def judge(self, check: Callable[[JobRequest], None]) -> None:
        try:
            check(self.request)
        except InvalidRequest as error:
            if error.param not in self.params:
                raise
            raise refused(self.params[error.param], error.message.removeprefix(f"{error.param}: ")) from None


def scene_requests(request: JobRequest, card: Card) -> list[SceneRequest]:
    """A request for each scene that opens a shot, or has something of its own for the model."""
    if not request.scenes:
        # A model that makes no video keeps the soundtrack, so that it is refused as any unknown input is.
        if SOUNDTRACK not in request.inputs or card.motion is None:
            return [SceneRequest(request, {})]
        inputs = {name: source for name, source in request.inputs.items() if name != SOUNDTRACK}
        return [SceneRequest(request.model_copy(update={"inputs": inputs}), {})]
    found = []
    for shot in shots_of(request):
        for index in shot.scenes:
            has_its_own = ending_of(request, index) or request.scenes[index].negative_prompt
            if index == shot.scenes.start or has_its_own:
                found.append(_scene_request(request, card, shot, index))
    return found


def _scene_request(request: JobRequest, card: Card, shot: Shot, index: int) -> SceneRequest:
    assert request.scenes
    scene = request.scenes[index]
    inputs: dict[str, str] = {}
    params = {}
    if index == shot.scenes.start:
        inputs |= shot.request.inputs
    elif "image" in card.inputs:
        inputs["image"] = "the last frame so far"
    if index or scene.image:
        params["inputs.image"] = f"scenes.{index}.image"
    if scene.rejoin:
        inputs["last_image"] = "the reused job's frame"
        params["inputs.last_image"] = rejoin_name(index)
    elif ending := ending_of(request, index):
        inputs["last_image"] = scene.last_image or request.inputs["last_image"]
        params["inputs.last_image"] = param_of(ending)
    fields: dict[str, object] = {"scenes": [scene], "inputs": inputs}
    if scene.negative_prompt is not None:
        fields["negative_prompt"] = scene.negative_prompt
        params["negative_prompt"] = f"scenes.{index}.negative_prompt"
    return SceneRequest(request.model_copy(update=fields), params)
