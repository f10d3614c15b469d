"""The pipelines that a model's weights serve: its own, and those that take a picture, a mask or earlier frames."""

import inspect
import re
from collections.abc import Set
from dataclasses import dataclass
from typing import Any, Self

import diffusers

from farm.spec.card import InputKind, Options
from farm_worker.runners.diffusers.calling import Parameters, parameters_taken
from farm_worker.runners.diffusers.load import Pipeline, find_class

INPUT_NAMES: dict[InputKind, str] = {
    "tensor": r"(\w+_)?latents|(\w+_)?prompt_(embeds(_\w+)?|attention_mask(_\d)?)|past_key_values|kv_cache",
    "mask": r"mask(_image)?",
    "image": r"(?!ip_adapter|num_)(\w+_)?images?",
    "video": r"(control_)?video|conditioning_frames",
    "audio": r"((src|reference)_)?audio|initial_audio_waveforms",
}
INPUTS_BY_SUFFIX = {"Img2ImgPipeline": {"image"}, "InpaintPipeline": {"image", "mask_image"}}
"""How diffusers names siblings, and the inputs that each needs, which its signature leaves optional."""
NEEDED_BY_SUFFIX = INPUTS_BY_SUFFIX | {"VideoToVideoPipeline": {"video"}}


@dataclass(frozen=True)
class Sibling:
    """A pipeline, and what it takes."""

    pipeline: Pipeline
    parameters: Parameters
    inputs: dict[str, InputKind]
    required_inputs: frozenset[str]

    @classmethod
    def of(cls, pipeline: Pipeline, options: Options) -> Self:
        parameters = parameters_taken(pipeline)
        inputs = {}
        for name, parameter in parameters.items():
            if name not in options.refused and (kind := _input_kind(parameter)):
                inputs[name] = kind
        required = {name for name in inputs if parameters[name].default is inspect.Parameter.empty}
        for suffix, needed in NEEDED_BY_SUFFIX.items():
            if type(pipeline).__name__.endswith(suffix):
                required |= needed & inputs.keys()
        return cls(pipeline, parameters, inputs, frozenset(required))

    @property
    def optional_inputs(self) -> Set[str]:
        return self.inputs.keys() - self.required_inputs


@dataclass(frozen=True)
class Siblings:
    choices: list[Sibling]
    """For a window that goes on from nothing. The model's own pipeline comes first."""
    continuing: Sibling
    """For a window that goes on from given frames. It may be the main one."""

    @property
    def main(self) -> Sibling:
        return self.choices[0]

    def taking(self, inputs: Set[str]) -> Sibling | None:
        """The first that takes those inputs, and needs no others."""
        return next((one for one in self.choices if one.required_inputs <= inputs <= one.inputs.keys()), None)


def find_siblings(pipeline: Pipeline, options: Options) -> Siblings:
    main = Sibling.of(pipeline, options)
    choices = [main]
    family = type(pipeline).__name__.removesuffix("Pipeline")
    for suffix, needed in INPUTS_BY_SUFFIX.items():
        if needed <= main.inputs.keys() or needed & set(options.refused):
            continue
        pipeline_class = getattr(diffusers, family + suffix, None)
        if pipeline_class and _has_components_for(pipeline, pipeline_class):
            choices.append(_build(pipeline_class, pipeline, options))
    if options.continuation and options.continuation.pipeline:
        return Siblings(choices, _build(find_class(options.continuation.pipeline), pipeline, options))
    return Siblings(choices, main)


def _input_kind(parameter: inspect.Parameter) -> InputKind | None:
    if parameter.annotation in (bool, int, float, str, "bool", "int", "float", "str"):
        return None
    return next((kind for kind, pattern in INPUT_NAMES.items() if re.fullmatch(pattern, parameter.name)), None)


def _has_components_for(pipeline: Pipeline, pipeline_class: Any) -> bool:
    wanted = inspect.signature(pipeline_class).parameters.values()
    return all(part.default is not part.empty or part.name in pipeline.components for part in wanted)


def _build(pipeline_class: Any, pipeline: Pipeline, options: Options) -> Sibling:
    """This doesn't use `from_pipe`, which would cast the shared weights to float32."""
    offered = {**pipeline.config, **pipeline.components}
    wanted = inspect.signature(pipeline_class).parameters
    return Sibling.of(pipeline_class(**{name: offered[name] for name in wanted if name in offered}), options)
