"""Judges a request by a model's card and fills in its defaults. The API and the worker both call this."""

from typing import Any, get_args

from farm.spec import limits
from farm.spec.card import Card, JsonType, Motion, Sound
from farm.spec.conditions import check_inputs, check_needs
from farm.spec.errors import suggest
from farm.spec.params import check_params
from farm.spec.plan import call_frames, frame_counts, opening_input, scene_ends
from farm.spec.request import ImageFormat, JobRequest, VideoFormat, too_long
from farm.spec.values import refused

SAMPLING = ("negative_prompt", "num_inference_steps", "guidance_scale")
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
KINDS: dict[str, tuple[str, tuple[str, ...], tuple[str, ...]]] = {
    "image": ("pictures", get_args(ImageFormat), ("num_frames", "seconds", "fps", "scenes")),
    "video": ("video", get_args(VideoFormat), ()),
    "audio": ("sound", ("wav",), ("width", "height", "num_frames", "fps", "scenes", "previews")),
}
"""What each kind of model makes; its formats, the default first; and the fields that it has no use for."""


def resolve(request: JobRequest, card: Card) -> JobRequest:
    """Resolving a resolved request changes nothing."""
    _check_arguments(request, card)
    check_params(request.params, card.limits)
    check_inputs(request, card)
    _check_abilities(request, card)
    defaults = _defaults(request, card)
    sampling = _sampling(request, card, defaults)
    check_needs(request, card, sampling | {"prompt": request.prompt}, defaults)
    filled = sampling | {"format": _format(request, card)}
    filled |= _sound_length(request, card.sound) if card.sound else _size(request, card, defaults)
    request = request.model_copy(update=filled)
    if request.crf and request.format != "mp4":
        raise refused("crf", "It applies to mp4 only.")
    return _resolve_video(request, card, card.motion, defaults) if card.motion else request


def shape_of(request: JobRequest, card: Card | None) -> str:
    """Jobs of one model and shape can share a denoiser call."""
    if card and card.motion:
        frames = call_frames(frame_counts(request, card.motion)[0], card.motion)
        return f"{request.width}x{request.height}x{frames}"
    return f"{request.width}x{request.height}x{request.num_frames or request.duration}"


def _defaults(request: JobRequest, card: Card) -> dict[str, Any]:
    """Those of the first pipeline that takes the request's inputs."""
    sets = zip(card.input_sets, card.input_defaults, strict=False)
    own: dict[str, Any] = next((defaults for inputs, defaults in sets if request.inputs.keys() <= set(inputs)), {})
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
        if not JSON_TYPES.get(type(value), set()) & set(types := card.parameters[name].types):
            raise refused(f"params.{name}", f"Expected {' or '.join(types)}.")


def _check_abilities(request: JobRequest, card: Card) -> None:
    if request.n > (card.limits.outputs or limits.OUTPUTS):
        raise refused("n", f"The limit for {request.model} is {card.limits.outputs} outputs.")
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
    values = {name: defaults.get(name) if (own := getattr(request, name)) is None else own for name in SAMPLING}
    if values["num_inference_steps"]:
        values["num_inference_steps"] = min(values["num_inference_steps"], most)
    # A pipeline refuses a text beside its embeddings, even an empty or a default one.
    return values | {name: None for name in ("prompt", "negative_prompt") if f"{name}_embeds" in request.inputs}


def _format(request: JobRequest, card: Card) -> str:
    makes, formats, useless = KINDS[card.kind]
    for name in useless:
        if getattr(request, name):
            raise refused(name, f"{request.model} makes {makes}, and has no use for it. Leave it out.")
    if request.format not in (None, *(formats := formats + ("latents",) * card.outputs_latents)):
        raise refused("format", f"{request.model} makes {makes}. Choose from: {', '.join(formats)}.")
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
    if (width or 1) * (height or 1) > (most := card.limits.pixels or limits.PIXELS):
        raise refused("width", f"{width}x{height} is over {request.model}'s limit of {most} pixels a frame.")
    sides = {"width": width, "height": height}
    for name, side in sides.items():
        if side and side > limits.SIDE:
            raise refused(name, f"The model's default of {side} is over the limit. Give at most {limits.SIDE}.")
    return sides


def _resolve_video(request: JobRequest, card: Card, motion: Motion, defaults: dict[str, Any]) -> JobRequest:
    most = card.limits.frames or limits.FRAMES
    filled: dict[str, Any] = {"fps": request.fps or motion.fps}
    if not request.duration:
        usual = min(defaults.get("num_frames") or motion.window, most)
        filled["num_frames"] = request.num_frames or (
            min(usual, _room(request, motion)) if _tie(request, motion) else usual
        )
    if request.format == "mp4":
        filled["crf"] = request.crf or DEFAULT_CRF
    request = request.model_copy(update=filled)
    if request.format == "latents" and request.fps != motion.fps:
        raise refused("fps", "Latents have the model's own rate. Leave it out.")
    for side in ("width", "height"):
        if request.format in ("mp4", "mov") and (getattr(request, side) or 0) % 2:
            raise refused(side, f"It must be even for {request.format}. The format `frames` takes any size.")
    _check_length(request, motion, most)
    return request


def _check_length(request: JobRequest, motion: Motion, most: int) -> None:
    param = "scenes" if request.scenes else "seconds" if request.seconds else "num_frames"
    rendered, played = frame_counts(request, motion)
    ends = scene_ends(request, motion)
    if played < 1 or len({0, *ends}) <= len(ends):
        raise refused(param, "That is shorter than one frame.")
    if rendered > most or played > limits.FRAMES:
        raise refused(param, f"The limit is {most if rendered > most else limits.FRAMES} frames.")
    if request.num_frames and (why := too_long(played, request.fps or motion.fps)):
        raise refused(param, why)
    if max(rendered, played) * request.n > limits.FRAMES:
        raise refused("n", f"The limit is {limits.FRAMES} frames for all outputs together. Submit several jobs.")
    tie, room, continuation = _tie(request, motion), _room(request, motion), motion.continuation
    advice = "For more, use a model that continues from its own frames, such as wan2.2-5b."
    if (tie or not continuation) and (len(ends) > 1 or rendered > room):
        limit = f"{request.model} makes at most one scene of {room} frames ({room / motion.fps:.3g} s)"
        raise refused(param, f"With {tie}, {limit}." if tie else f"{limit}. {advice}")
    if continuation and continuation.style == "native" and len(ends) > 1:
        raise refused(param, f"{request.model} makes at most one scene. {advice}")


def _tie(request: JobRequest, motion: Motion) -> str | None:
    """Something in the request that belongs to one call of the pipeline, and can't be spread over a chain."""
    spread = (opening_input(request, motion), "last_image")
    others = (f"inputs.{name}" for name in request.inputs if name not in spread)
    return "the format `latents`" if request.format == "latents" else next(others, None)


def _room(request: JobRequest, motion: Motion) -> int:
    """The new frames that the first window can hold."""
    extends = motion.continuation if "video" in request.inputs else None
    return motion.window - (extends.history if extends else 0)
