"""Reads a pipeline into a card. Its attributes are guessed at here, once for each load."""

import math
from typing import Any, Literal

from farm.spec.card import Abilities, Card, InputKind, Motion, Options, Parameter, Sound
from farm.spec.errors import SetupError
from farm_worker.runners.diffusers import effects
from farm_worker.runners.diffusers.calling import Arguments
from farm_worker.runners.diffusers.load import Pipeline, denoiser_config, has_experts
from farm_worker.runners.diffusers.parameters import LENGTH_ARGUMENTS, RATE_ARGUMENTS, parameters_of
from farm_worker.runners.diffusers.variants import Variant

UNPROVEN = Abilities(interleaves=False, stacks=False, resumes=False)
USUAL_SOUND_SECONDS = 10


def sound_rate(pipeline: Pipeline) -> int | None:
    """Samples a second, if it returns sound."""
    configs = [getattr(getattr(pipeline, name, None), "config", None) for name in ("vocoder", "vae")]
    names = ("output_sampling_rate", "audio_sampling_rate", "sampling_rate", "sample_rate")
    return next(filter(None, (_first(owner, *names) for owner in (configs[0], pipeline, configs[1]))), None)


def describe(variants: list[Variant], continuer: Variant, options: Options, revision: str) -> Card:
    pipeline, taken = variants[0].pipeline, variants[0].arguments
    every = {name: argument for variant in reversed(variants) for name, argument in variant.arguments.items()}
    parameters = parameters_of(every, options)
    motion = _motion(pipeline, options, taken, parameters) if "num_frames" in taken else None
    sound = None if motion else _sound(pipeline, taken)
    side = None if sound else _usual_side(pipeline)
    for name in ("width", "height"):
        if name in parameters and parameters[name].default is None:
            parameters[name] = parameters[name].model_copy(update={"default": side})
    ignored = effects.ignored(variants[0], parameters.keys() | variants[0].inputs.keys())
    open_to_siblings = parameters.keys() - {*options.defaults, *ignored}
    sets = [variant.inputs for variant in variants]
    set_defaults = [_own_defaults(variant, parameters, open_to_siblings) for variant in variants]
    if motion and motion.continuation and motion.continuation.style != "native":
        sets, set_defaults = _chained_inputs(variants[0], continuer), []
    kinds = {name: kind for inputs in sets for name, kind in inputs.items()}
    names = parameters.keys() | kinds.keys()
    loras: Literal["single", "experts"] = "experts" if has_experts(pipeline) else "single"
    sized = "width" in taken or bool(variants[0].required)
    return Card(
        revision=revision,
        pipeline=type(pipeline).__name__,
        kind="video" if motion else "audio" if sound else "image",
        parameters=parameters,
        inputs=sorted(kinds),
        input_kinds=kinds,
        input_sets=[sorted(inputs) for inputs in sets],
        input_defaults=set_defaults,
        input_needs=effects.needs(variants, names) | options.needs,
        thresholds=effects.thresholds(variants[0], names),
        ignored=ignored,
        required_inputs=sorted(variants[0].required),
        sizes=options.sizes or ([(side, side)] if side and not sized else None),
        size_multiple=options.size_multiple or (_size_multiple(pipeline) if sized and not sound else 1),
        motion=motion,
        sound=sound,
        loras=loras if hasattr(pipeline, "load_lora_weights") else "none",
        outputs_latents="output_type" in taken and "vae" in pipeline.components,
        limits=options.limits,
        abilities=UNPROVEN,
    )


def _own_defaults(variant: Variant, parameters: dict[str, Parameter], names: set[str]) -> dict[str, Any]:
    own = {name: argument.default for name, argument in variant.arguments.items() if name in names}
    return {
        name: own[name] for name in own if isinstance(own[name], int | float) and own[name] != parameters[name].default
    }


def _chained_inputs(main: Variant, continuer: Variant) -> list[dict[str, InputKind]]:
    """The chain itself fills a continuing pipeline's picture, video and mask."""
    sets: list[dict[str, InputKind]] = [{} if main is continuer else main.inputs]
    sets.append({name: kind for name, kind in continuer.inputs.items() if name != "mask"})
    return [*filter(None, sets[:1]), sets[1] | {"image": "image", "video": "video"}]


def _sound(pipeline: Pipeline, taken: Arguments) -> Sound | None:
    length, rate = next((taken[name] for name in LENGTH_ARGUMENTS if name in taken), None), sound_rate(pipeline)
    if not (length and rate):
        return None
    latents, hop = _first(denoiser_config(pipeline), "sample_size"), _first(pipeline.vae, "hop_length")
    most = latents * hop / rate if isinstance(latents, int) and hop else None
    usual = length.default if isinstance(length.default, int | float) else USUAL_SOUND_SECONDS
    return Sound(sample_rate=rate, seconds=min(usual, most or usual), most_seconds=most)


def _first(owner: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(owner, name, None))), None)


def _latent_scale(pipeline: Pipeline) -> int:
    return _first(pipeline, "vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor") or 1


def _usual_side(pipeline: Pipeline) -> int | None:
    latent = _first(pipeline, "default_sample_size") or _first(denoiser_config(pipeline), "sample_size")
    return latent * _latent_scale(pipeline) if isinstance(latent, int) else None


def _size_multiple(pipeline: Pipeline) -> int:
    patch = _first(denoiser_config(pipeline), "patch_size") or 1
    processor = getattr(_first(pipeline, "video_processor", "image_processor"), "config", None)
    packed: int = _first(processor, "vae_scale_factor") or 1
    return math.lcm(8, packed, _latent_scale(pipeline) * (patch if isinstance(patch, int) else patch[-1]))


def _motion(pipeline: Pipeline, options: Options, taken: Arguments, parameters: dict[str, Parameter]) -> Motion:
    rates = (taken[name].default for name in RATE_ARGUMENTS if name in taken)
    step = _first(pipeline, "vae_scale_factor_temporal", "vae_temporal_compression_ratio") or 1
    usual = taken["num_frames"].default if isinstance(taken["num_frames"].default, int) else 0
    window = options.window or max(usual, parameters["num_frames"].default or 0)
    window -= (window - 1) % step
    if window < 1 or (options.continuation and options.continuation.history >= window):
        raise SetupError("Say how many frames the model makes at once, beyond its history: --set window=FRAMES")
    if (default := parameters["num_frames"].default) and default > window:
        parameters["num_frames"] = parameters["num_frames"].model_copy(update={"default": window})
    return Motion(
        fps=options.fps or next((rate for rate in rates if isinstance(rate, int | float)), 16),
        frame_step=step,
        min_frames=options.min_frames or 1,
        window=window,
        continuation=options.continuation,
    )
