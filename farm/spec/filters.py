"""Filters, such as `smooth` and upscalers: models that take no prompt, and turn a video of any length into another."""

from farm.spec.card import Abilities, Card, Filter, Limits, Motion, Parameter
from farm.spec.request import JobRequest

SOURCE_FPS = "source_fps"
"""The parameter of an interpolator that says at what rate its source is read. By default, the source's own."""
USUAL_FPS = 24
"""For a source that states no rate."""


def filter_card(revision: str, pipeline: str, *, scale: int = 1, interpolates: bool = False) -> Card:
    """Make a filter's card. One that works on each frame by itself takes a picture too."""
    parameters = {side: Parameter(types=["integer"], default=None) for side in ("width", "height")}
    if interpolates:
        parameters[SOURCE_FPS] = Parameter(types=["number"], default=None)
    inputs = ["video"] if interpolates else ["image", "video"]
    return Card(
        revision=revision,
        pipeline=pipeline,
        kind="video",
        filter=Filter(scale=scale, interpolates=interpolates),
        parameters=parameters,
        inputs=inputs,
        input_sets=[[name] for name in inputs],
        required_inputs=["video"],
        sizes=None,
        size_multiple=1,
        motion=Motion(fps=USUAL_FPS, frame_step=1, min_frames=1, window=USUAL_FPS, continuation=None),
        abilities=Abilities(interleaves=True, stacks=False, resumes=False),
        limits=Limits(outputs=1),
    )


def card_for(request: JobRequest, card: Card) -> Card:
    """A filter that is given a picture is a model of pictures. Any other card stays as it is."""
    if card.filter and "image" in request.inputs and "image" in card.inputs:
        return card.model_copy(update={"kind": "image", "motion": None, "required_inputs": ["image"]})
    return card
