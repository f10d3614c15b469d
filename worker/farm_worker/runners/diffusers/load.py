"""Builds stock pipelines from files. Safetensors only, and no code from the model's own files."""

import inspect
import re
from contextlib import suppress
from importlib import import_module
from typing import Any

import diffusers
import torch
import transformers
from diffusers.loaders.single_file import FromSingleFileMixin
from diffusers.loaders.single_file_utils import SingleFileComponentError

from farm.spec.card import Configured, Options
from farm.spec.errors import SetupError, suggest
from farm_worker.runners.sources.fetch import Snapshot

Pipeline = Any
SMALL_MODEL_BYTES = 2 * 2**30
DENOISER = re.compile(r"transformer|unet|^prior$|^decoder$")

for library in (diffusers, transformers):
    library.utils.logging.disable_progress_bar()
    library.utils.logging.disable_default_handler()  # so that their lines take the farm's format
    library.utils.logging.enable_propagation()


def read_pipeline(snapshot: Snapshot, options: Options, device: torch.device) -> Pipeline:
    """It stays on the CPU, unless a quantizer puts it elsewhere."""
    small = 0 < snapshot.size <= SMALL_MODEL_BYTES  # a modular index may only point at weights elsewhere
    usual = options.dtype or ("bfloat16" if device.type == "cuda" and not small else "float32")
    dtypes = {name: getattr(torch, dtype) for name, dtype in {"default": usual, **options.component_dtypes}.items()}
    quantized = {name: configured(choice, name) for name, choice in options.quantization.items()}
    for name in quantized.keys() - snapshot.index.keys():
        raise SetupError(f"quantization: The model has no part '{name}'. {suggest(name, snapshot.index)}")
    kind = find_class(options.pipeline or str(snapshot.index["_class_name"]))
    reading = {"dtype": dtypes, "variant": options.variant, "use_safetensors": True, "trust_remote_code": False}
    if issubclass(kind, diffusers.ModularPipeline):
        pipeline = _modular(kind, snapshot, reading | ({"quantization_config": quantized} if quantized else {}))
    else:
        if quantized:
            reading["quantization_config"] = diffusers.PipelineQuantizationConfig(quant_mapping=quantized)
        pipeline = (
            _single_file(kind, snapshot, reading) if snapshot.file else kind.from_pretrained(snapshot.parts, **reading)
        )
    if choice := options.scheduler:
        solver = find_class(choice.name)
        for name in choice.config.keys() - (known := inspect.signature(solver).parameters.keys()):
            raise SetupError(f"scheduler: {choice.name} has no setting '{name}'. {suggest(name, known)}")
        pipeline.scheduler = solver.from_config(pipeline.scheduler.config, **choice.config)
    return pipeline


def _modular(kind: Any, snapshot: Snapshot, reading: dict[str, Any]) -> Pipeline:
    """Diffusers only logs a part that fails to load."""
    if snapshot.file:
        raise SetupError("pipeline: A modular one loads from a folder, not from a single file.")
    pipeline = kind(pretrained_model_name_or_path=str(snapshot.parts))
    pipeline.load_components(**reading)
    for name in pipeline.null_component_names:
        if (snapshot.index.get(name) or [None])[0]:
            raise SetupError(f"Its {name} could not be loaded. The worker's log says why.")
    return pipeline


def _single_file(kind: Any, snapshot: Snapshot, reading: dict[str, Any]) -> Pipeline:
    """A checkpoint holds a whole pipeline, or only a denoiser, and then the other parts come with the configs."""
    file, config, dtypes = str(snapshot.file), str(snapshot.parts), reading["dtype"]
    if "quantization_config" in reading:
        raise SetupError("quantization: It works on a model in diffusers' folder layout, not on a single file.")
    name, *others = (name for name, part in snapshot.index.items() if DENOISER.search(name) and part[0])
    if others:
        raise SetupError("The model has several denoisers, and nothing says which the file is. Add it as a folder.")
    if issubclass(kind, FromSingleFileMixin):
        with suppress(SingleFileComponentError):
            pipeline = kind.from_single_file(file, config=config, dtype=dtypes["default"])
            for other in dtypes.keys() & modules(pipeline).keys():
                pipeline.components[other].to(dtypes[other])
            return pipeline
    part = find_class(snapshot.index[name][1])
    denoiser = part.from_single_file(file, config=config, subfolder=name, dtype=dtypes.get(name, dtypes["default"]))
    return kind.from_pretrained(config, **reading, **{name: denoiser})


def find_class(name: str, library: Any = diffusers) -> Any:
    if not isinstance(found := getattr(library, name, None), type):
        raise SetupError(f"{library.__name__} {library.__version__} has no class {name}. {suggest(name, dir(library))}")
    return found


def configured(choice: Configured, part: str = "") -> Any:
    """Text encoders take transformers' own configs. TorchAO's config holds another, named in the same way."""
    config = dict(choice.config)
    if isinstance(inner := config.get("quant_type"), dict):
        config["quant_type"] = getattr(import_module("torchao.quantization"), inner["name"])(**inner.get("config", {}))
    return find_class(choice.name, transformers if part.startswith("text_encoder") else diffusers)(**config)


def modules(pipeline: Pipeline) -> dict[str, Any]:
    return {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}


def denoisers(pipeline: Pipeline) -> dict[str, Any]:
    return {name: part for name, part in modules(pipeline).items() if DENOISER.search(name)}


def denoiser_config(pipeline: Pipeline) -> Any:
    return next((denoiser.config for denoiser in denoisers(pipeline).values()), None)


def has_experts(pipeline: Pipeline) -> bool:
    return denoisers(pipeline).keys() >= {"transformer", "transformer_2"}
