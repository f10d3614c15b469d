"""Learns from a lone safetensors file which other files it needs."""

import re
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from farm.spec.errors import InvalidRequest, SetupError
from farm_worker.runners.sources import fingerprint, layout

FP8_SCALES = (".scale_weight", ".weight_scale")
VAE_PREFIXES = ("first_stage_model.", "vae.")
TEXT_ENCODER_PREFIX = re.compile(
    r"cond_stage_model\.|conditioner\.embedders\.\d\.(?=transformer|model)|text_encoders\.(clip_l|clip_g|t5xxl)\."
)
READABLE_TEXT_ENCODERS = ("CLIPText", "T5Encoder")
"""The only kinds that diffusers can take from a single file."""
GUESS_SECONDS = 300
GUESS_CONFIG = """
import sys
from diffusers.loaders.single_file_utils import fetch_diffusers_config
from safetensors.torch import load_file
print(fetch_diffusers_config(load_file(sys.argv[1]))["pretrained_model_name_or_path"])
"""


def refuse_scaled_fp8(tensor_names: Collection[str]) -> None:
    if any(name.endswith(FP8_SCALES) for name in tensor_names):
        raise InvalidRequest("It holds scaled FP8 weights, whose scales diffusers would drop. Use the 16-bit file.")


def guess_config(file: Path) -> str:
    """The Hub model whose configs diffusers would choose. A process of its own asks, since that loads torch."""

    def ask_diffusers() -> str:
        command = [sys.executable, "-P", "-c", GUESS_CONFIG, str(file)]
        try:
            answer = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=GUESS_SECONDS)
        except subprocess.SubprocessError as error:
            raise SetupError("Diffusers could not tell which model the file is. Name one as `config`.") from error
        return answer.stdout.split()[-1]

    return fingerprint.remembered("configs", file, ask_diffusers)


def holds_whole_pipeline(tensor_names: Collection[str], index: dict[str, Any]) -> bool:
    """Whether the file has the weights of every component in the index, and not only the denoiser's."""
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
