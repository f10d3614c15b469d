"""The pipelines that a model's weights serve: its own, and the siblings that take a picture or a mask."""

import inspect
import re
from dataclasses import dataclass
from typing import Any, Self

import diffusers

from farm.spec.card import InputKind, Options
from farm_worker.runners.diffusers.calling import Arguments, arguments
from farm_worker.runners.diffusers.load import Pipeline, find_class

INPUT_NAMES: dict[InputKind, str] = {
    "tensor": r"(\w+_)?latents|(\w+_)?prompt_(embeds(_\w+)?|attention_mask(_\d)?)|past_key_values|kv_cache",
    "mask": r"mask(_image)?",
    "image": r"(?!ip_adapter|num_)(\w+_)?images?",
    "video": r"(control_)?video|conditioning_frames",
    "audio": r"((src|reference)_)?audio|initial_audio_waveforms",
}
TASKS = {"Img2ImgPipeline": {"image"}, "InpaintPipeline": {"image", "mask_image"}}
"""How diffusers names siblings, and the inputs that each needs, which its signature leaves optional."""


@dataclass(frozen=True)
class Variant:
    pipeline: Pipeline
    arguments: Arguments
    inputs: dict[str, InputKind]
    required: frozenset[str]

    @classmethod
    def of(cls, pipeline: Pipeline, options: Options) -> Self:
        taken, kind = arguments(pipeline), type(pipeline).__name__
        inputs = {
            name: found
            for name, argument in taken.items()
            if name not in options.refused and (found := _input_kind(name, argument))
        }
        required = {name for name in inputs if taken[name].default is inspect.Parameter.empty}
        required |= {name for ending, names in TASKS.items() if kind.endswith(ending) for name in names}
        return cls(pipeline, taken, inputs, frozenset(required & inputs.keys()))

    def takes(self, names: set[str]) -> bool:
        return self.required <= names <= self.inputs.keys()


def _input_kind(name: str, argument: inspect.Parameter) -> InputKind | None:
    if argument.annotation in (bool, int, float, str, "bool", "int", "float", "str"):
        return None
    return next((kind for kind, pattern in INPUT_NAMES.items() if re.fullmatch(pattern, name)), None)


def variants(pipeline: Pipeline, options: Options) -> list[Variant]:
    """A job gets the first that takes its inputs."""
    found = [Variant.of(pipeline, options)]
    for ending, needs in TASKS.items():
        kind = getattr(diffusers, type(pipeline).__name__.removesuffix("Pipeline") + ending, None)
        if kind and not needs <= found[0].inputs.keys() and not needs & set(options.refused):
            parts = inspect.signature(kind).parameters.values()
            if all(part.default is not part.empty or part.name in pipeline.components for part in parts):
                found.append(sibling(pipeline, kind, options))
    return found


def continuer(main: Variant, options: Options) -> Variant:
    """The pipeline that goes on from given frames: a sibling, or the same one."""
    name = options.continuation and options.continuation.pipeline
    return sibling(main.pipeline, find_class(name), options) if name else main


def sibling(pipeline: Pipeline, kind: Any, options: Options) -> Variant:
    """Not through `from_pipe`, which would cast the shared weights to float32."""
    offered = {**pipeline.config, **pipeline.components}
    return Variant.of(
        kind(**{name: offered[name] for name in inspect.signature(kind).parameters if name in offered}), options
    )
