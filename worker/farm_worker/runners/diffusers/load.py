"""Builds stock pipelines from files on this machine.

Safetensors only, and no code from the model's own files.
"""

import inspect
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
from farm_worker.protocol import Snapshot
from farm_worker.runners.diffusers import schedulers
from farm_worker.runners.runner import InvalidModel
from farm_worker.runners.sources.layout import DENOISER

Pipeline = Any
SMALL_MODEL_BYTES = 2 * 2**30
"""A model up to this size stays in single precision on a GPU too."""

for library in (diffusers, transformers):
    library.utils.logging.disable_progress_bar()
    library.utils.logging.disable_default_handler()  # so that their lines take the farm's format
    library.utils.logging.enable_propagation()


def read_pipeline(snapshot: Snapshot, options: Options, device: torch.device) -> Pipeline:
    """Load a pipeline. It stays on the CPU, unless a quantizer puts it elsewhere."""
    quantization = _quantization_configs(snapshot, options)
    pipeline_class = find_class(options.pipeline or str(snapshot.index["_class_name"]))
    settings = {
        "dtype": _dtypes(snapshot, options, device),
        "variant": options.variant,
        "use_safetensors": True,
        "trust_remote_code": False,
        "local_files_only": True,
    }
    if issubclass(pipeline_class, diffusers.ModularPipeline):
        if quantization:
            settings["quantization_config"] = quantization
        pipeline = _read_modular(pipeline_class, snapshot, settings)
    elif snapshot.file:
        if quantization:
            raise InvalidModel(
                "quantization: It works on a model in diffusers' folder layout, not on a single file.",
            )
        pipeline = _read_single_file(pipeline_class, snapshot, settings)
    else:
        if quantization:
            settings["quantization_config"] = diffusers.PipelineQuantizationConfig(
                quant_mapping=quantization,
            )
        pipeline = pipeline_class.from_pretrained(snapshot.parts, **settings, **dict.fromkeys(options.left_out))
    if options.scheduler:
        pipeline.scheduler = _replace_scheduler(pipeline.scheduler, options.scheduler)
    if options.timesteps or options.sigmas:
        pipeline.scheduler = schedulers.with_schedule(pipeline.scheduler, options)
    return pipeline


def _dtypes(snapshot: Snapshot, options: Options, device: torch.device) -> dict[str, torch.dtype]:
    small = 0 < snapshot.size <= SMALL_MODEL_BYTES  # a modular index may only point at weights elsewhere
    usual = options.dtype or ("bfloat16" if device.type == "cuda" and not small else "float32")
    return {name: getattr(torch, dtype) for name, dtype in {"default": usual, **options.component_dtypes}.items()}


def _quantization_configs(snapshot: Snapshot, options: Options) -> dict[str, Any]:
    if unknown := options.quantization.keys() - snapshot.index.keys():
        name = min(unknown)
        raise InvalidModel(
            f"quantization: The model has no part '{name}'. {suggest(name, snapshot.index)}",
        )
    return {name: configured(choice, name) for name, choice in options.quantization.items()}


def _replace_scheduler(scheduler: Any, choice: Configured) -> Any:
    scheduler_class = find_class(choice.name)
    known = inspect.signature(scheduler_class).parameters.keys()
    if unknown := choice.config.keys() - known:
        name = min(unknown)
        raise InvalidModel(
            f"scheduler: {choice.name} has no setting '{name}'. {suggest(name, known)}",
        )
    return scheduler_class.from_config(scheduler.config, **choice.config)


def _read_modular(pipeline_class: Any, snapshot: Snapshot, settings: dict[str, Any]) -> Pipeline:
    if snapshot.file:
        raise InvalidModel("pipeline: A modular one loads from a folder, not from a single file.")
    pipeline = pipeline_class(pretrained_model_name_or_path=str(snapshot.parts))
    pipeline.load_components(**settings)
    # Diffusers only logs a component that fails to load, so the cause may be one that mends.
    for name in pipeline.null_component_names:
        library_name, *_ = snapshot.index.get(name) or [None]
        if library_name:
            raise SetupError(f"Its {name} could not be loaded. The worker's log says why.")
    return pipeline


def _read_single_file(
    pipeline_class: Any,
    snapshot: Snapshot,
    settings: dict[str, Any],
) -> Pipeline:
    """A checkpoint holds a whole pipeline, or only a denoiser.

    Then the other components come with the configs.
    """
    file = str(snapshot.file)
    configs = {"config": str(snapshot.parts), "local_files_only": True}
    dtypes = settings["dtype"]
    name, *others = (name for name, part in snapshot.index.items() if DENOISER.search(name) and part[0])
    if others:
        raise InvalidModel(
            "The model has several denoisers, and nothing says which the file is. Add it as a folder.",
        )
    if issubclass(pipeline_class, FromSingleFileMixin):
        with suppress(SingleFileComponentError):
            pipeline = pipeline_class.from_single_file(file, dtype=dtypes["default"], **configs)
            for component in dtypes.keys() & modules(pipeline).keys():
                pipeline.components[component].to(dtypes[component])
            return pipeline
    denoiser_class = find_class(snapshot.index[name][1])
    dtype = dtypes.get(name, dtypes["default"])
    denoiser = denoiser_class.from_single_file(file, subfolder=name, dtype=dtype, **configs)
    return pipeline_class.from_pretrained(str(snapshot.parts), **settings, **{name: denoiser})


def find_class(name: str, library: Any = diffusers) -> Any:
    found = getattr(library, name, None)
    if not isinstance(found, type):
        cause = f"{library.__name__} {library.__version__} has no class {name}."
        raise InvalidModel(f"{cause} {suggest(name, dir(library))}")
    return found


def configured(choice: Configured, component: str = "") -> Any:
    """Make the config that an option names. Text encoders take transformers' own."""
    settings = dict(choice.config)
    inner = settings.get("quant_type")
    if isinstance(inner, dict):  # TorchAO's config holds another, named in the same way
        inner_class = getattr(import_module("torchao.quantization"), inner["name"])
        settings["quant_type"] = inner_class(**inner.get("config", {}))
    library = transformers if component.startswith("text_encoder") else diffusers
    return find_class(choice.name, library)(**settings)


def modules(pipeline: Pipeline) -> dict[str, Any]:
    return {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}


def denoisers(pipeline: Pipeline) -> dict[str, Any]:
    return {name: part for name, part in modules(pipeline).items() if DENOISER.search(name)}


def denoiser_config(pipeline: Pipeline) -> Any:
    return next((denoiser.config for denoiser in denoisers(pipeline).values()), None)


def has_experts(pipeline: Pipeline) -> bool:
    return denoisers(pipeline).keys() >= {"transformer", "transformer_2"}


def is_quantized(module: torch.nn.Module) -> bool:
    return bool(getattr(module, "hf_quantizer", None))
