"""LoRAs and uploaded models. A file of weights travels as pieces, each known by its SHA-256."""

import re
from datetime import datetime
from pathlib import PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from farm.spec import limits
from farm.spec.card import Options
from farm.spec.values import Input, Label, Name, Prompt, Value, refusal, storable

PIECE_BYTES = 64 * 2**20
"""Any size up to `limits.FILE_BYTES` is taken, but equal files are stored once only if they are cut alike."""
MODEL_SUFFIXES = (".safetensors", ".json", ".txt", ".model", ".jinja", ".tiktoken")
"""What a pipeline loads. Pickles and code are never run, so they are never stored."""
CHECKPOINT_SUFFIXES = (".safetensors", ".gguf")
"""A model that is a single file has one of these."""
GGUF_MAGIC = b"GGUF"
ADAPTER_TENSOR = re.compile(r"lora|lokr|hada_|\.diff(_[bm])?$", re.IGNORECASE)
"""Found in the name of a LoRA's tensor."""
INDEXES = ("model_index.json", "modular_model_index.json")

Expert = Literal["high", "low"]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Pieces = Annotated[list[Sha256], Field(max_length=limits.WEIGHT_PIECES, description="A file's pieces, in order.")]


def _inside(path: str) -> str:
    if any(part in ("", ".", "..") or len(part.encode()) > 255 for part in storable(path).split("/")):
        raise ValueError("Give a path inside the model's folder, such as vae/config.json.")
    if not path.endswith(MODEL_SUFFIXES + CHECKPOINT_SUFFIXES):
        raise ValueError(f"Only these files are loaded: {', '.join(MODEL_SUFFIXES)}, .gguf.")
    return path


class PieceList(Input):
    pieces: list[Sha256] = Field(max_length=limits.WEIGHT_PIECES)


class MissingPieces(Value):
    missing: list[str]


class NewLora(Input):
    name: Name
    file: Pieces | None = Field(None, description="The pieces of its file, for a model with one denoiser.")
    high: Pieces | None = Field(None, description="The pieces of its file for the high-noise expert.")
    low: Pieces | None = Field(None, description="The pieces of its file for the low-noise expert.")
    about: Prompt | None = Field(None, description="For users: its model, its trigger words.")
    pinned: bool = False

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if bool(self.file) == bool(self.high or self.low):
            raise refusal("file", "Give either file, or high and low (one may be left out) for a two-expert model.")
        return self


class Lora(Value):
    name: str
    about: str | None
    experts: list[Expert] = Field(description="Those that it has a file for. Empty: it is for one denoiser.")
    bytes: int
    pinned: bool
    created_at: datetime


class UploadedModel(Input):
    name: Name
    files: dict[Annotated[Label, AfterValidator(_inside)], Pieces] = Field(min_length=1, max_length=limits.WEIGHT_FILES)
    options: Options = Options()

    @model_validator(mode="after")
    def _is_a_model(self) -> Self:
        is_folder = self.options.runner or any(index in self.files for index in INDEXES)
        if not (is_folder or self._is_checkpoint()):
            checkpoint = "one .safetensors or .gguf checkpoint, and beside it only what the option low_noise names"
            raise refusal("files", f"Give a folder with model_index.json at its top, or {checkpoint}.")
        if self.files.keys() & {str(folder) for path in self.files for folder in PurePosixPath(path).parents}:
            raise refusal("files", "One path is given as both a file and a folder.")
        if sum(map(len, self.files.values())) > limits.WEIGHT_PIECES:
            raise refusal("files", f"The limit is {limits.WEIGHT_PIECES} pieces. Cut larger ones.")
        return self

    def _is_checkpoint(self) -> bool:
        """One file; or two, of which the high-noise expert's is at the top."""
        if not all(path.endswith(CHECKPOINT_SUFFIXES) for path in self.files):
            return False
        sources = [path for path in self.files if path != self.options.low_noise]
        return len(sources) == 1 and (len(self.files) == 1 or "/" not in sources[0])


class Reload(Input):
    revision: Label | None = Field(None, description="A branch, tag or commit on the Hub. By default, the same again.")
