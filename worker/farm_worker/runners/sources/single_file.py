"""Learns from a lone checkpoint which model it is, and which other files it needs."""

import json
import re
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from farm.spec.card import Options
from farm.spec.errors import InvalidRequest, SetupError
from farm.spec.weights import ADAPTER_TENSOR
from farm_worker.runners.sources import fingerprint, layout
from farm_worker.runners.sources.tensor_files import FP8_SCALES, Shapes

VAE_PREFIXES = ("first_stage_model.", "vae.")
TEXT_ENCODER_PREFIX = re.compile(
    r"cond_stage_model\.|conditioner\.embedders\.\d\.(?=transformer|model)|text_encoders\.(clip_l|clip_g|t5xxl)\."
)
READABLE_TEXT_ENCODERS = ("CLIPText", "T5Encoder")
"""The only kinds that diffusers can take from a single file."""
GUESS_SECONDS = 300
GUESS_CONFIG = """
import json, sys, torch
from diffusers.loaders.single_file_utils import fetch_diffusers_config
tensors = {name: torch.empty(shape, device="meta") for name, shape in json.load(sys.stdin).items()}
print(fetch_diffusers_config(tensors)["pretrained_model_name_or_path"])
"""
LAST_GUESS = "stable-diffusion-v1-5/stable-diffusion-v1-5"
"""What diffusers says of any file that it doesn't know."""
UNET_INPUT = re.compile(r"input_blocks\.0\.0\.weight$|^conv_in\.weight$")
PICTURE_CHANNELS = (3, 12, 48)
WAN_5B = "Wan-AI/Wan2.2-TI2V-5B-Diffusers"
WAN_5B_CHANNELS = (3072, 48)
WAN_EXPERTS = {(5120, 16): "Wan-AI/Wan2.2-T2V-A14B-Diffusers", (5120, 36): "Wan-AI/Wan2.2-I2V-A14B-Diffusers"}
"""By the patch embedding's channels, out and in. Diffusers takes each for Wan 2.1's, whose shapes are the same."""
EXPERT_FILE = re.compile(r"(high|low)[ _-]?noise|A14B", re.IGNORECASE)
EXPERTS = ["transformer", "transformer_2"]
NAME_BOTH = "Give the high-noise expert's file as the source, and the other's as `low_noise`."


def refuse_lora(file: Path, shapes: Shapes) -> None:
    has_layers = any(name.endswith(".weight") and not ADAPTER_TENSOR.search(name) for name in shapes)
    if not has_layers and any(ADAPTER_TENSOR.search(name) for name in shapes):
        raise InvalidRequest(f"{file.name} is a LoRA, not a model. Add it with `farm loras add`.")


def is_upscaler(shapes: Shapes) -> bool:
    """Whether it is a network that convolves RGB, as it is or cut into squares, and is no part of a pipeline."""
    if holds_other_components(shapes) or any(UNET_INPUT.search(name) for name in shapes):
        return False
    return any(len(shape) == 4 and shape[1] in PICTURE_CHANNELS for shape in shapes.values())


def guess_config(file: Path, shapes: Shapes, *, is_pair: bool) -> str:
    """The Hub model that has the file's configs."""
    channels = next((shape[:2] for name, shape in shapes.items() if _is_patch_embedding(name)), None)
    if channels == WAN_5B_CHANNELS:
        return WAN_5B
    if channels in WAN_EXPERTS and is_pair:
        return WAN_EXPERTS[channels]
    if channels in WAN_EXPERTS and EXPERT_FILE.search(file.name):
        raise InvalidRequest(f"By its name, {file.name} is one of two experts. {NAME_BOTH} If not, name its `config`.")
    guess = fingerprint.remembered("configs", file, lambda: _ask_diffusers(shapes))
    if guess == LAST_GUESS and not any(UNET_INPUT.search(name) for name in shapes):
        example = min(shapes, default="")
        cause = f"{file.name} is no denoiser that diffusers knows: its tensors have names like '{example}'."
        raise InvalidRequest(f"{cause} If it is one, name the model that it was made from, as `config`.")
    return guess


def _is_patch_embedding(name: str) -> bool:
    return name.removeprefix("model.diffusion_model.") == "patch_embedding.weight"


def _ask_diffusers(shapes: Shapes) -> str:
    """A process of its own asks, since that loads torch."""
    command = [sys.executable, "-P", "-c", GUESS_CONFIG]
    try:
        answer = subprocess.check_output(command, input=json.dumps(shapes), text=True, timeout=GUESS_SECONDS)
    except subprocess.SubprocessError as error:
        raise SetupError("Diffusers could not tell which model the file is. Name one as `config`.") from error
    return answer.split()[-1]


def denoisers_of(index: dict[str, Any], options: Options) -> list[layout.Component]:
    """The components that the file, and any `low_noise` beside it, stand for."""
    if "Modular" in str(options.pipeline or index.get("_class_name")):
        raise InvalidRequest("pipeline: A modular one loads from a folder, not from a single file.")
    found = [each for each in layout.components(index) if each.is_denoiser and each.name not in options.left_out]
    found.sort(key=lambda component: component.name)
    names = [component.name for component in found]
    if options.low_noise and names != EXPERTS:
        raise InvalidRequest("low_noise: The model doesn't have two experts. Name one that has, as `config`.")
    if not options.low_noise and len(names) > 1:
        remedy = NAME_BOTH if names == EXPERTS else "Add it as a folder."
        raise InvalidRequest(f"The model has several denoisers, and nothing says which the file is. {remedy}")
    if not names:
        raise InvalidRequest("config: That model has no denoiser that the file could be. Name another.")
    return found


def holds_other_components(tensor_names: Collection[str]) -> bool:
    """Whether the file has a VAE or a text encoder that diffusers can read. It would drop their FP8 scales."""
    names = [name for name in tensor_names if name.startswith(VAE_PREFIXES) or TEXT_ENCODER_PREFIX.match(name)]
    return bool(names) and not any(name.endswith(FP8_SCALES) for name in names)


def holds_whole_pipeline(tensor_names: Collection[str], index: dict[str, Any]) -> bool:
    """Whether the file has the weights of every component in the index, and not only the denoiser's."""
    if not holds_other_components(tensor_names):
        return False
    text_encoders = {match[0] for name in tensor_names if (match := TEXT_ENCODER_PREFIX.match(name))}
    needed_text_encoders = 0
    for component in layout.components(index):
        if component.is_denoiser or component.name == layout.SAFETY_CHECKER:
            continue
        if component.class_name.startswith(READABLE_TEXT_ENCODERS):
            needed_text_encoders += 1
        elif component.name == "vae":
            if not any(name.startswith(VAE_PREFIXES) for name in tensor_names):
                return False
        elif not layout.WEIGHTLESS_CLASS.search(component.class_name):
            return False
    return len(text_encoders) >= needed_text_encoders
