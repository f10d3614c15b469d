"""Reads a pipeline into a card. Its attributes are guessed at here, once for each load."""

import math
from collections.abc import Set
from typing import Any, Literal

from farm.spec.card import Card, InputKind, Motion, Options, Parameter, Sound
from farm_worker.runners.diffusers import effects, schedulers
from farm_worker.runners.diffusers.calling import SCHEDULER, Parameters
from farm_worker.runners.diffusers.load import Pipeline, denoiser_config, has_experts
from farm_worker.runners.diffusers.parameters import LENGTH_ARGUMENTS, RATE_ARGUMENTS, settable_parameters
from farm_worker.runners.diffusers.siblings import Sibling, Siblings
from farm_worker.runners.runner import UNPROVEN, InvalidModel

USUAL_SOUND_SECONDS = 10
USUAL_FPS = 16
MOST_LATENT_CHANNELS = 128


def describe(siblings: Siblings, options: Options, revision: str) -> Card:
    main = siblings.main
    pipeline = main.pipeline
    taken: Parameters = {}
    for sibling in reversed(siblings.choices):  # so that the main one's defaults win
        taken |= sibling.parameters
    parameters = settable_parameters(taken, options)
    makes_video = "num_frames" in main.parameters or "video" in main.required_inputs
    motion = _motion(main, options, parameters) if makes_video else None
    sound = None if motion else _sound(main)
    side = None if sound else _usual_side(pipeline)
    parameters = _with_size_defaults(parameters, side, motion)

    ignored = effects.ignored(main, parameters.keys() | main.inputs.keys())
    if motion and motion.continuation and motion.continuation.style != "native":
        input_sets = _chained_input_sets(siblings)
        input_defaults = []
    else:
        input_sets = [sibling.inputs for sibling in siblings.choices]
        free = parameters.keys() - {*options.defaults, *ignored}
        input_defaults = [_own_defaults(sibling, parameters, free) for sibling in siblings.choices]
    input_kinds = {name: kind for inputs in input_sets for name, kind in inputs.items()}
    names = parameters.keys() | input_kinds.keys()
    takes_a_size = "width" in main.parameters or bool(main.required_inputs)

    return Card(
        revision=revision,
        pipeline=type(pipeline).__name__,
        kind=_kind(motion, sound),
        parameters=parameters,
        inputs=sorted(input_kinds),
        input_kinds=input_kinds,
        input_sets=[sorted(inputs) for inputs in input_sets],
        input_defaults=input_defaults,
        input_needs=effects.needs(siblings, names) | options.needs,
        thresholds=effects.thresholds(main, names),
        ignored=ignored,
        required_inputs=sorted(main.required_inputs),
        sizes=options.sizes or ([(side, side)] if side and not takes_a_size else None),
        size_multiple=options.size_multiple or (_size_multiple(pipeline) if takes_a_size and not sound else 1),
        motion=motion,
        sound=sound,
        loras=_lora_support(pipeline),
        schedulers=_scheduler_names(pipeline, parameters),
        outputs_latents="output_type" in main.parameters and "vae" in pipeline.components,
        limits=options.limits,
        abilities=UNPROVEN,
    )


def sample_rate(pipeline: Pipeline) -> int | None:
    """Samples a second, if it returns sound."""
    for owner in (_config_of(pipeline, "vocoder"), pipeline, _config_of(pipeline, "vae")):
        rate: int | None = _first(owner, "output_sampling_rate", "audio_sampling_rate", "sampling_rate", "sample_rate")
        if rate:
            return rate
    return None


def latent_values_per_pixel(pipeline: Pipeline) -> float:
    """An upper bound, for one frame."""
    channels: int = _first(denoiser_config(pipeline), "in_channels") or MOST_LATENT_CHANNELS
    return channels / _latent_scale(pipeline) ** 2


def _first(owner: Any, *names: str) -> Any:
    """The first of those attributes that is set."""
    return next((value for name in names if (value := getattr(owner, name, None))), None)


def _config_of(pipeline: Pipeline, component: str) -> Any:
    return getattr(getattr(pipeline, component, None), "config", None)


def _kind(motion: Motion | None, sound: Sound | None) -> Literal["image", "video", "audio"]:
    if motion:
        return "video"
    return "audio" if sound else "image"


def _scheduler_names(pipeline: Pipeline, parameters: dict[str, Parameter]) -> list[str]:
    if SCHEDULER not in parameters:
        return []
    names = list(schedulers.choices(pipeline))
    if parameters[SCHEDULER].default not in (None, *names):
        raise InvalidModel(f"defaults.scheduler: Choose from: {', '.join(names)}.")
    return names


def _lora_support(pipeline: Pipeline) -> Literal["none", "single", "experts"]:
    if not hasattr(pipeline, "load_lora_weights"):
        return "none"
    return "experts" if has_experts(pipeline) else "single"


def _with_size_defaults(
    parameters: dict[str, Parameter], side: int | None, motion: Motion | None
) -> dict[str, Parameter]:
    """Fill in a width and height that the pipeline leaves open, and keep the default length within one window."""
    sides = parameters.keys() & {"width", "height"}
    defaults = {name: side for name in sides if parameters[name].default is None}
    if motion and _default_frames(parameters) > motion.window:
        defaults["num_frames"] = motion.window
    return parameters | {name: parameters[name].model_copy(update={"default": defaults[name]}) for name in defaults}


def _own_defaults(sibling: Sibling, parameters: dict[str, Parameter], names: Set[str]) -> dict[str, Any]:
    """The numbers among a sibling's defaults that differ from the card's."""
    return {
        name: own.default
        for name, own in sibling.parameters.items()
        if name in names and isinstance(own.default, int | float) and own.default != parameters[name].default
    }


def _chained_input_sets(siblings: Siblings) -> list[dict[str, InputKind]]:
    """The chain itself fills a continuing pipeline's picture, video and mask."""
    continuing = {name: kind for name, kind in siblings.continuing.inputs.items() if name != "mask"}
    continuing |= {"image": "image", "video": "video"}
    if "mask" in siblings.main.inputs:  # given a mask, it repaints a video
        return [continuing, siblings.main.inputs]
    if siblings.main is siblings.continuing or not siblings.main.inputs:
        return [continuing]
    return [siblings.main.inputs, continuing]


def _sound(main: Sibling) -> Sound | None:
    length = next((main.parameters[name] for name in LENGTH_ARGUMENTS if name in main.parameters), None)
    rate = sample_rate(main.pipeline)
    if not (length and rate):
        return None
    latents = _first(denoiser_config(main.pipeline), "sample_size")
    hop = _first(main.pipeline.vae, "hop_length")
    most = latents * hop / rate if isinstance(latents, int) and hop else None
    usual = length.default if isinstance(length.default, int | float) else USUAL_SOUND_SECONDS
    return Sound(sample_rate=rate, seconds=min(usual, most or usual), most_seconds=most)


def _latent_scale(pipeline: Pipeline) -> int:
    return _first(pipeline, "vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor") or 1


def _usual_side(pipeline: Pipeline) -> int | None:
    latent = _first(pipeline, "default_sample_size") or _first(denoiser_config(pipeline), "sample_size")
    return latent * _latent_scale(pipeline) if isinstance(latent, int) else None


def _size_multiple(pipeline: Pipeline) -> int:
    patch = _first(denoiser_config(pipeline), "patch_size") or 1
    patch_width = patch if isinstance(patch, int) else patch[-1]
    processor = getattr(_first(pipeline, "video_processor", "image_processor"), "config", None)
    packed: int = _first(processor, "vae_scale_factor") or 1
    return math.lcm(8, packed, _latent_scale(pipeline) * patch_width)


def _default_frames(parameters: Parameters | dict[str, Parameter]) -> int:
    """0 if there is none, as in a pipeline that makes as many as its video has."""
    default = parameters["num_frames"].default if "num_frames" in parameters else None
    return default if isinstance(default, int) else 0


def _motion(main: Sibling, options: Options, parameters: dict[str, Parameter]) -> Motion:
    frame_step = _first(main.pipeline, "vae_scale_factor_temporal", "vae_temporal_compression_ratio") or 1
    window = options.window or max(_default_frames(main.parameters), _default_frames(parameters))
    window -= (window - 1) % frame_step
    if window < 1 or (options.continuation and options.continuation.history >= window):
        raise InvalidModel("Say how many frames the model makes at once, beyond its history: --set window=FRAMES")
    rates = (main.parameters[name].default for name in RATE_ARGUMENTS if name in main.parameters)
    return Motion(
        fps=options.fps or next((rate for rate in rates if isinstance(rate, int | float)), USUAL_FPS),
        frame_step=frame_step,
        min_frames=options.min_frames or 1,
        window=window,
        continuation=options.continuation,
    )
