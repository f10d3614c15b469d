"""Which of a pipeline's arguments a request may set, with their types and defaults."""

import inspect
import re

from farm.spec.card import JsonType, Options, Parameter
from farm.spec.errors import SetupError, suggest
from farm.spec.resolve import FIELDS
from farm_worker.runners.diffusers.calling import Arguments

RATE_ARGUMENTS = ("frame_rate", "fps")
LENGTH_ARGUMENTS = ("audio_end_in_s", "audio_length_in_s", "audio_duration_s", "audio_duration", "duration")
FARM_OWNED = re.compile(
    r"output_type|return_dict|batch_size|num_\w+_per_prompt|callback\w*|initial_audio_sampling_rate|audio_start_in_s|"
    + "|".join(RATE_ARGUMENTS + LENGTH_ARGUMENTS)
)
TYPE_WORDS: dict[str, JsonType] = {"bool": "boolean", "int": "integer", "float": "number", "str": "string"}
CONTAINER_WORDS = {"list", "List", "tuple", "Tuple"}
FILLER_WORDS = {"None", "NoneType", "Optional", "Union", "typing", "class"}


def parameters_of(taken: Arguments, options: Options) -> dict[str, Parameter]:
    plain = {name: types for name, argument in taken.items() if (types := _types(name, argument))}
    plain = {name: types for name, types in plain.items() if not FARM_OWNED.fullmatch(name)}
    for name in options.defaults.keys() - plain.keys():
        raise SetupError(
            f"The model's options give a default for '{name}', which it doesn't take. {suggest(name, plain)}"
        )
    defaults = {name: argument.default for name, argument in taken.items() if argument.default is not argument.empty}
    defaults |= options.defaults
    return {
        name: Parameter(types=types, default=defaults.get(name))
        for name, types in plain.items()
        if name not in options.refused
    }


def _types(name: str, argument: inspect.Parameter) -> list[JsonType]:
    """The JSON types that an argument takes, or none if it wants tensors, pictures or code."""
    annotation = type(argument.default) if argument.annotation is argument.empty else argument.annotation
    words = set(re.findall(r"\w+", str(annotation))) - FILLER_WORDS
    if words - TYPE_WORDS.keys() - CONTAINER_WORDS and name not in FIELDS:
        return []
    if "str" in words or name.endswith("prompt"):
        return ["string"]  # a list of texts would be a batch, and a job is one sample
    outside_lists = set(re.findall(r"\w+", re.sub(r"(?i)(list|tuple)\[.*?\]", "", str(annotation))))
    types = [kind for word, kind in TYPE_WORDS.items() if word in outside_lists]
    return [*types, "array"] if words & CONTAINER_WORDS else types or (["number"] if name in FIELDS else [])
