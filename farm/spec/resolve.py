"""Judges a request by a model's card and fills in its defaults. The API and the worker both call this."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, get_args

from farm.spec import limits
from farm.spec.card import Card, JsonType, Motion, Sound
from farm.spec.conditions import check_inputs, check_needs
from farm.spec.errors import suggest
from farm.spec.filters import card_for
from farm.spec.frames import frame_counts, opening_input, running_inputs, scene_ends
from farm.spec.params import check_params
from farm.spec.plan import call_frames
from farm.spec.request import SOUNDTRACK, ImageFormat, JobRequest, VideoFormat, rejoin_name, too_long
from farm.spec.scene_checks import scene_requests
from farm.spec.shots import shots_of
from farm.spec.values import refused

SAMPLING = ("negative_prompt", "num_inference_steps", "guidance_scale", "scheduler")
FIELDS = ("prompt", "width", "height", "num_frames", *SAMPLING)
"""The pipeline arguments that have a request field of their own. All others go in `params`."""
DEFAULT_CRF = 18
JSON_TYPES: dict[type, set[JsonType]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
}


@dataclass(frozen=True)
class ModelKind:
    makes: str
    formats: tuple[str, ...]
    """The default first."""
    unused_fields: tuple[str, ...]


VIDEO_ONLY = ("scenes", "hold_colour", "reuse", "source_cuts")
KINDS = {
    "image": ModelKind("pictures", get_args(ImageFormat), ("num_frames", "seconds", "fps", *VIDEO_ONLY)),
    "video": ModelKind("video", get_args(VideoFormat), ()),
    "audio": ModelKind("sound", ("wav",), ("width", "height", "num_frames", "fps", "previews", *VIDEO_ONLY)),
}


def resolve(request: JobRequest, card: Card) -> JobRequest:
    """Check a request and fill in its defaults. Resolving a resolved request changes nothing."""
    card = card_for(request, card)
    _check_arguments(request, card)
    check_params(request.params, card)
    scenes = scene_requests(request, card)
    for scene in scenes:
        scene.judge(partial(_check_scene, card))
    _check_abilities(request, card)
    defaults = _defaults(request, card)
    sampling = _sampling(request, card, defaults)
    for scene in scenes:
        scene.judge(partial(_check_effect, card, sampling, defaults))
    filled = sampling | {"format": _format(request, card)}
    filled |= _sound_length(request, card.sound) if card.sound else _size(request, card, defaults)
    request = request.model_copy(update=filled)
    if request.crf and request.format != "mp4":
        raise refused("crf", "It applies to mp4 only.")
    if card.motion:
        return _resolve_video(request, card, card.motion, defaults)
    return request


def formats_of(card: Card) -> list[str]:
    """The formats that a model can give, the default first."""
    formats = list(KINDS[card.kind].formats)
    if card.outputs_latents:
        formats.append("latents")
    return formats


def shape_of(request: JobRequest, card: Card | None) -> str:
    """Jobs of one model and shape can share a denoiser call."""
    if card and card.motion:
        longest = max(frame_counts(shot.request, card.motion).rendered for shot in shots_of(request))
        frames = call_frames(longest, card.motion)
        return f"{request.width}x{request.height}x{frames}"
    return f"{request.width}x{request.height}x{request.num_frames or request.duration}"


def _defaults(request: JobRequest, card: Card) -> dict[str, Any]:
    """The defaults of the first pipeline that takes the request's inputs."""
    sets = zip(card.input_sets, card.input_defaults, strict=False)
    given = request.inputs.keys() - {SOUNDTRACK}
    own: dict[str, Any] = next((defaults for inputs, defaults in sets if given <= set(inputs)), {})
    return {name: parameter.default for name, parameter in card.parameters.items()} | own


def _check_arguments(request: JobRequest, card: Card) -> None:
    for name in ("prompt", *SAMPLING):
        if getattr(request, name) not in (None, "") and name not in card.parameters:
            raise refused(name, f"{request.model} has no use for it. Leave it out.")
    if request.scenes and "prompt" not in card.parameters:
        raise refused("scenes", f"{request.model} has no use for prompts. Give seconds instead.")
    prompted = request.prompt is not None or request.scenes or "prompt_embeds" in request.inputs
    if "prompt" in card.parameters and not prompted:
        raise refused("prompt", f"{request.model} needs a prompt.")
    others = card.parameters.keys() - FIELDS
    for name, value in request.params.items():
        if name in FIELDS:
            raise refused(f"params.{name}", f"Give {name} as a field of the request itself.")
        if name not in others:
            raise refused(f"params.{name}", f"{request.model} takes no such argument. {suggest(name, others)}")
        types = card.parameters[name].types
        if JSON_TYPES.get(type(value), set()).isdisjoint(types):
            raise refused(f"params.{name}", f"Expected {' or '.join(types)}.")


def _check_scene(card: Card, request: JobRequest) -> None:
    if request.negative_prompt and "negative_prompt" not in card.parameters:
        raise refused("negative_prompt", f"{request.model} has no use for it. Leave it out.")
    check_inputs(request, card)


def _check_effect(card: Card, sampling: dict[str, Any], defaults: dict[str, Any], request: JobRequest) -> None:
    fields = sampling | {"prompt": request.prompt}
    if request.negative_prompt:
        fields["negative_prompt"] = request.negative_prompt
    check_needs(request, card, fields, defaults)


def _check_abilities(request: JobRequest, card: Card) -> None:
    if request.n > (card.limits.outputs or limits.OUTPUTS):
        raise refused("n", f"The limit for {request.model} is {card.limits.outputs} outputs.")
    if request.scheduler and request.scheduler not in card.schedulers:
        raise refused("scheduler", f"{request.model} has no such one. Choose from: {', '.join(card.schedulers)}.")
    if request.loras and card.loras == "none":
        raise refused("loras", f"{request.model} takes no LoRAs.")
    if request.previews and not card.abilities.resumes:
        raise refused("previews", f"{request.model} can't show previews. Leave them out.")
    if request.previews and request.format == "latents":
        raise refused("previews", "Latents are never decoded, so there is nothing to show.")


def _sampling(request: JobRequest, card: Card, defaults: dict[str, Any]) -> dict[str, Any]:
    most = card.limits.steps or limits.STEPS
    if (request.num_inference_steps or 0) > most:
        raise refused("num_inference_steps", f"The limit for {request.model} is {most} steps.")
    values = {name: defaults.get(name) for name in SAMPLING}
    values |= request.model_dump(include=set(SAMPLING), exclude_none=True)
    if values["num_inference_steps"]:
        values["num_inference_steps"] = min(values["num_inference_steps"], most)
    # A pipeline refuses a text beside its embeddings, even an empty or a default one.
    return values | {name: None for name in ("prompt", "negative_prompt") if f"{name}_embeds" in request.inputs}


def _format(request: JobRequest, card: Card) -> str:
    kind = KINDS[card.kind]
    for name in kind.unused_fields:
        if getattr(request, name):
            raise refused(name, f"{request.model} makes {kind.makes}, and has no use for it. Leave it out.")
    formats = formats_of(card)
    if request.format and request.format not in formats:
        raise refused("format", f"{request.model} makes {kind.makes}. Choose from: {', '.join(formats)}.")
    return request.format or formats[0]


def _sound_length(request: JobRequest, sound: Sound) -> dict[str, float]:
    seconds = request.seconds or sound.seconds
    most = min(sound.most_seconds or limits.SECONDS, limits.SECONDS)
    if seconds > most:
        raise refused("seconds", f"{request.model} makes at most {most:g} seconds.")
    if seconds * sound.sample_rate < 1:
        raise refused("seconds", "That is shorter than one sample.")
    return {"seconds": seconds}


def _size(request: JobRequest, card: Card, defaults: dict[str, Any]) -> dict[str, int | None]:
    usual = card.sizes[0] if card.sizes else (None, None)
    width = request.width or defaults.get("width") or usual[0] or request.height
    height = request.height or defaults.get("height") or usual[1] or request.width
    if card.sizes and (width, height) not in card.sizes:
        blamed = "height" if any(width == size[0] for size in card.sizes) else "width"
        sizes = ", ".join(f"{w}x{h}" for w, h in card.sizes)
        raise refused(blamed, f"{request.model} can't draw {width}x{height}, only {sizes}.")
    if width and not card.sizes and "width" not in card.parameters:
        raise refused("width", f"{request.model} chooses its own size. Leave out width and height.")
    most = card.limits.pixels or limits.PIXELS
    if (width or 1) * (height or 1) > most:
        raise refused("width", f"{width}x{height} is over {request.model}'s limit of {most} pixels a frame.")
    sides = {"width": width, "height": height}
    for name, side in sides.items():
        if side and side > limits.SIDE:
            raise refused(name, f"The model's default of {side} is over the limit. Give at most {limits.SIDE}.")
    return sides


def _resolve_video(request: JobRequest, card: Card, motion: Motion, defaults: dict[str, Any]) -> JobRequest:
    most = card.limits.frames or limits.FRAMES
    filled: dict[str, Any] = {"fps": request.fps or motion.fps}
    if not (request.duration or request.num_frames):
        filled["num_frames"] = min(_default_frames(request, motion, defaults), most)
    if request.format == "mp4":
        filled["crf"] = request.crf or DEFAULT_CRF
    request = request.model_copy(update=filled)
    if request.format == "latents" and request.fps != motion.fps:
        raise refused("fps", "Latents have the model's own rate. Leave it out.")
    for side in ("width", "height"):
        if request.format in ("mp4", "mov") and (getattr(request, side) or 0) % 2:
            raise refused(side, f"It must be even for {request.format}. The format `frames` takes any size.")
    if request.format == "latents" and SOUNDTRACK in request.inputs:
        raise refused(f"inputs.{SOUNDTRACK}", "Latents hold no sound. Leave it out.")
    if request.source_cuts and not footage_input(request, card):
        raise refused("source_cuts", "It applies to a video that is filtered, or redrawn in windows. Leave it out.")
    for index, scene in enumerate(request.scenes or []):
        if scene.rejoin and running_inputs(request, motion):
            raise refused(rejoin_name(index), "A video that is redrawn can't rejoin another. Leave it out.")
    shots = [shot.request for shot in shots_of(request)]
    _check_length(request, shots, motion, most)
    if len(shots) > 1 and (running := running_inputs(request, motion)):
        raise refused("scenes", f"The shots are those of inputs.{running[0]}. Leave out the cuts.")
    if len(shots) > 1 and (cause := needs_one_window(request, motion, besides="image")):
        raise refused("scenes", f"With {cause}, {request.model} makes one shot. Leave out the cuts.")
    for shot in shots:
        _check_windows(shot, motion)
    return request


def _default_frames(request: JobRequest, motion: Motion, defaults: dict[str, Any]) -> int:
    frames: int = defaults.get("num_frames") or motion.window
    if needs_one_window(request, motion):
        return min(frames, _first_window_frames(request, motion))
    return frames


def _length_param(request: JobRequest) -> str:
    """The field in which the request gives its length."""
    if request.scenes:
        return "scenes"
    return "seconds" if request.seconds else "num_frames"


def _check_length(request: JobRequest, shots: list[JobRequest], motion: Motion, most: int) -> None:
    param = _length_param(request)
    rendered = 0
    played = 0
    for shot in shots:
        counts = frame_counts(shot, motion)
        has_empty_scene = any(start == end for start, end in pairwise([0, *scene_ends(shot, motion)]))
        if counts.played < 1 or has_empty_scene:
            raise refused(param, "That is shorter than one frame.")
        rendered += counts.rendered
        played += counts.played
    if rendered > most:
        raise refused(param, f"The limit is {most} frames.")
    if played > limits.FRAMES:
        raise refused(param, f"The limit is {limits.FRAMES} frames.")
    if request.num_frames and (why := too_long(played, request.fps or motion.fps)):
        raise refused(param, why)


def _check_windows(request: JobRequest, motion: Motion) -> None:
    """Refuse a shot that takes several windows, where they can't be chained."""
    param = _length_param(request)
    several_scenes = len(request.scenes or []) > 1
    room = _first_window_frames(request, motion)
    advice = "For more, cut between scenes, or use a model that continues from its own frames, such as wan2.2-5b."
    if several_scenes or frame_counts(request, motion).rendered > room:
        limit = f"{request.model} makes at most one scene of {room} frames ({room / motion.fps:.3g} s)"
        if cause := needs_one_window(request, motion):
            raise refused(param, f"With {cause}, {limit}.")
        if not (motion.continuation or running_inputs(request, motion)):
            raise refused(param, f"{limit}. {advice}")
    if several_scenes and motion.continuation and motion.continuation.style == "native":
        raise refused(param, f"{request.model} makes at most one scene. {advice}")


def footage_input(request: JobRequest, card: Card) -> str | None:
    """The video that the job filters or redraws window by window, and whose cuts it keeps."""
    if card.filter:
        return "video" if "video" in request.inputs else None
    if card.motion is None or needs_one_window(request, card.motion):
        return None
    return next(iter(running_inputs(request, card.motion)), None)


def needs_one_window(request: JobRequest, motion: Motion, besides: str | None = None) -> str | None:
    """Name something in the request that belongs to one call of the pipeline, if there is anything."""
    if request.format == "latents":
        return "the format `latents`"
    of_any_length = {opening_input(request, motion), *running_inputs(request, motion), "last_image", SOUNDTRACK}
    for name in request.inputs:
        if name not in of_any_length and name != besides:
            return f"inputs.{name}"
    return None


def _first_window_frames(request: JobRequest, motion: Motion) -> int:
    """The new frames that the first window can hold."""
    if motion.continuation and opening_input(request, motion) == "video":
        return motion.window - motion.continuation.history
    return motion.window
