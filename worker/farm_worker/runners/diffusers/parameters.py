"""Which of a pipeline's arguments a request may set, with their types and defaults."""

import inspect
import re

from farm.spec.card import JsonType, Options, Parameter
from farm.spec.errors import suggest
from farm.spec.resolve import FIELDS
from farm_worker.runners.diffusers.calling import Parameters
from farm_worker.runners.runner import InvalidModel

RATE_ARGUMENTS = ("frame_rate", "fps")
LENGTH_ARGUMENTS = (
    "audio_end_in_s",
    "audio_length_in_s",
    "audio_duration_s",
    "audio_duration",
    "duration",
)
FARM_OWNED = re.compile(
    r"output_type|return_dict|batch_size|num_\w+_per_prompt|callback\w*|initial_audio_sampling_rate|audio_start_in_s|"
    + "|".join(RATE_ARGUMENTS + LENGTH_ARGUMENTS),
)
TYPE_WORDS: dict[str, JsonType] = {
    "bool": "boolean",
    "int": "integer",
    "float": "number",
    "str": "string",
}
CONTAINER_WORDS = {"list", "List", "tuple", "Tuple"}
FILLER_WORDS = {"None", "NoneType", "Optional", "Union", "typing", "class"}


def settable_parameters(taken: Parameters, options: Options) -> dict[str, Parameter]:
    settable = {}
    for name, parameter in taken.items():
        types = _json_types(parameter)
        if types and not FARM_OWNED.fullmatch(name):
            default = None if parameter.default is parameter.empty else parameter.default
            settable[name] = Parameter(types=types, default=options.defaults.get(name, default))
    if unknown := options.defaults.keys() - settable.keys():
        name = min(unknown)
        cause = f"The model's options give a default for '{name}', which it doesn't take."
        raise InvalidModel(f"{cause} {suggest(name, settable)}")
    return {name: parameter for name, parameter in settable.items() if name not in options.refused}


def _json_types(parameter: inspect.Parameter) -> list[JsonType]:
    """The JSON types that an argument takes, or none if it wants tensors, pictures or code."""
    annotation = str(type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation)
    words = set(re.findall(r"\w+", annotation)) - FILLER_WORDS
    is_field = parameter.name in FIELDS
    if words - TYPE_WORDS.keys() - CONTAINER_WORDS and not is_field:
        return []
    if "str" in words or parameter.name.endswith("prompt"):
        return ["string"]  # a list of texts would be a batch, and a job is one sample
    outside_lists = set(re.findall(r"\w+", re.sub(r"(?i)(list|tuple)\[.*?\]", "", annotation)))
    types = [json_type for word, json_type in TYPE_WORDS.items() if word in outside_lists]
    if words & CONTAINER_WORDS:
        return [*types, "array"]
    if is_field and not types:
        return ["number"]
    return types
