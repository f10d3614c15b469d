"""Builds stock pipelines from files on this machine.

Safetensors only, and no code from the model's own files.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import diffusers
import torch
import transformers
from diffusers.loaders.single_file import FromSingleFileMixin
from diffusers.loaders.single_file_utils import SingleFileComponentError

from farm.spec.card import Configured, Options
from farm.spec.errors import SetupError, suggest
from farm_worker.calls.device import half_dtype
from farm_worker.protocol import Snapshot
from farm_worker.runners import installed
from farm_worker.runners.diffusers import schedulers
from farm_worker.runners.diffusers.checkpoints.denoiser import read_denoiser
from farm_worker.runners.diffusers.checkpoints.packed_linear import PackedLinear
from farm_worker.runners.runner import InvalidModel
from farm_worker.runners.sources import layout, single_file, tensor_files

Pipeline = Any
SMALL_MODEL_BYTES = 2 * 2**30
"""A model up to this size stays in single precision on a GPU too."""
NEVER_RUN = "Code among a model's files is never run: install it as a package, with an entry point."

for library in (diffusers, transformers):
    library.utils.logging.disable_progress_bar()
    library.utils.logging.disable_default_handler()  # so that their lines take the farm's format
    library.utils.logging.enable_propagation()


def read_pipeline(snapshot: Snapshot, options: Options, device: torch.device) -> Pipeline:
    """Load a pipeline. It stays on the CPU, unless a quantizer puts it elsewhere."""
    quantization = _quantization_configs(snapshot, options)
    pipeline_class = _find_pipeline_class(options.pipeline or snapshot.index.get("_class_name"))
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
            raise InvalidModel("quantization: It works on a model in diffusers' folder layout, not on a single file.")
        pipeline = _read_single_file(pipeline_class, snapshot, snapshot.file, options, settings)
    else:
        if quantization:
            settings["quantization_config"] = diffusers.PipelineQuantizationConfig(quant_mapping=quantization)
        pipeline = _read_folder(pipeline_class, snapshot, settings, given=dict.fromkeys(options.left_out))
    if options.scheduler:
        pipeline.scheduler = _replace_scheduler(pipeline.scheduler, options.scheduler)
    if options.timesteps or options.sigmas:
        pipeline.scheduler = schedulers.with_schedule(pipeline.scheduler, options)
    return pipeline


def _dtypes(snapshot: Snapshot, options: Options, device: torch.device) -> dict[str, torch.dtype]:
    small = 0 < snapshot.size <= SMALL_MODEL_BYTES  # a modular index may only point at weights elsewhere
    usual = half_dtype(device) if device.type == "cuda" and not small else torch.float32
    default = getattr(torch, options.dtype) if options.dtype else usual
    return {"default": default} | {name: getattr(torch, dtype) for name, dtype in options.component_dtypes.items()}


def _quantization_configs(snapshot: Snapshot, options: Options) -> dict[str, Any]:
    if unknown := options.quantization.keys() - snapshot.index.keys():
        name = min(unknown)
        raise InvalidModel(f"quantization: The model has no part '{name}'. {suggest(name, snapshot.index)}")
    return {name: configured(choice, name) for name, choice in options.quantization.items()}


def _replace_scheduler(scheduler: Any, choice: Configured) -> Any:
    scheduler_class = find_class(choice.name)
    known = inspect.signature(scheduler_class).parameters.keys()
    if unknown := choice.config.keys() - known:
        name = min(unknown)
        raise InvalidModel(f"scheduler: {choice.name} has no setting '{name}'. {suggest(name, known)}")
    return scheduler_class.from_config(scheduler.config, **choice.config)


def _read_modular(pipeline_class: Any, snapshot: Snapshot, settings: dict[str, Any]) -> Pipeline:
    pipeline = pipeline_class(pretrained_model_name_or_path=str(snapshot.parts))
    pipeline.load_components(**settings)
    # Diffusers only logs a component that fails to load, so the cause may be one that mends.
    for name in pipeline.null_component_names:
        library_name, *_ = snapshot.index.get(name) or [None]
        if library_name:
            raise SetupError(f"Its {name} could not be loaded. The worker's log says why.")
    return pipeline


def _read_folder(pipeline_class: Any, snapshot: Snapshot, settings: dict[str, Any], given: dict[str, Any]) -> Pipeline:
    """`given` has the components that aren't to be read from the folder."""
    wanted = inspect.signature(pipeline_class).parameters.keys() - given.keys()
    for component in layout.components(snapshot.index):
        if component.name in wanted:
            _check_component_class(component)
    with _without_pipeline_code(snapshot) as folder:
        pipeline = pipeline_class.from_pretrained(folder, **settings, **given)
    for name, module in modules(pipeline).items():
        if unfilled := [key for key, weight in module.named_parameters() if weight.is_meta]:
            cause = f"The weights of its {name} lack {len(unfilled)} of the tensors, such as {unfilled[0]}."
            raise InvalidModel(f"{cause} They aren't those of the {type(module).__name__} that its config describes.")
    return pipeline


@contextmanager
def _without_pipeline_code(snapshot: Snapshot) -> Iterator[Path]:
    """The model's folder, less any Python file that its index names, which diffusers would insist on running."""
    if not isinstance(snapshot.index.get("_class_name"), list):
        yield snapshot.parts
        return
    with TemporaryDirectory() as links:
        for entry in snapshot.parts.iterdir():
            if entry.suffix != ".py":
                Path(links, entry.name).symlink_to(entry)
        yield Path(links)


def _read_single_file(
    pipeline_class: Any, snapshot: Snapshot, file: Path, options: Options, settings: dict[str, Any]
) -> Pipeline:
    """A checkpoint holds a whole pipeline, or only a denoiser. Then the other components come with the configs."""
    dtypes = settings["dtype"]
    given = dict.fromkeys(options.left_out)
    files = [file, snapshot.low_noise_file] if snapshot.low_noise_file else [file]
    for component, own_file in zip(single_file.denoisers_of(snapshot.index, options), files, strict=True):
        dtype = dtypes.get(component.name, dtypes["default"])
        config_folder = snapshot.parts / component.subfolder
        given[component.name] = read_denoiser(find_class(component.class_name), config_folder, own_file, dtype)

    has_more = not tensor_files.is_gguf(file) and single_file.holds_other_components(tensor_files.shapes(file))
    if has_more and issubclass(pipeline_class, FromSingleFileMixin):
        with suppress(SingleFileComponentError):
            pipeline = pipeline_class.from_single_file(
                str(file), config=str(snapshot.parts), local_files_only=True, dtype=dtypes["default"], **given
            )
            for name in (dtypes.keys() & modules(pipeline).keys()) - given.keys():
                pipeline.components[name].to(dtypes[name])
            return pipeline
    return _read_folder(pipeline_class, snapshot, settings, given)


def _find_pipeline_class(name: object) -> Any:
    """An index that came with code of its own names a file and a class. Only an installed class is ever used."""
    if isinstance(name, list) and name and installed.find_pipeline(str(name[-1])):
        name = name[-1]
    if not isinstance(name, str):
        raise InvalidModel(f"Its index's `_class_name` is no pipeline that this worker has. {NEVER_RUN}")
    found = find_class(name)
    if issubclass(found, torch.nn.Module | diffusers.SchedulerMixin):
        raise InvalidModel(f"{name} is not a pipeline. Give the folder of a whole pipeline, or set `pipeline`.")
    return found


def _check_component_class(component: layout.Component) -> None:
    """Diffusers would raise an AttributeError, or look for code among the model's files."""
    libraries = {"diffusers": diffusers, "transformers": transformers}
    if component.library in libraries:
        find_class(component.class_name, libraries[component.library])
    elif not hasattr(diffusers.pipelines, component.library) and not find_spec(component.library.partition(".")[0]):
        cause = f"Its {component.name} is a {component.class_name} from {component.library}, which isn't installed."
        raise InvalidModel(f"{cause} {NEVER_RUN}")


def find_class(name: str, library: Any = diffusers) -> Any:
    """A pipeline class that the machine's owner installed comes before diffusers' own."""
    if library is diffusers and (entry := installed.find_pipeline(name)):
        return installed.load(entry, diffusers.ConfigMixin)
    found = getattr(library, name, None)
    if isinstance(found, type):
        return found
    sentences = [f"{library.__name__} {library.__version__} has no class {name}."]
    if nearest := get_close_matches(name[:100], dir(library), n=1, cutoff=0.8):
        sentences.append(f"Did you mean '{nearest[0]}'?")
    sentences.append(f"It may need a newer {library.__name__}. {NEVER_RUN}")
    raise InvalidModel(" ".join(sentences))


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
    return {name: part for name, part in modules(pipeline).items() if layout.DENOISER.search(name)}


def denoiser_config(pipeline: Pipeline) -> Any:
    return next((denoiser.config for denoiser in denoisers(pipeline).values()), None)


def has_experts(pipeline: Pipeline) -> bool:
    return denoisers(pipeline).keys() >= {"transformer", "transformer_2"}


def is_quantized(module: torch.nn.Module) -> bool:
    has_packed_layers = any(isinstance(layer, PackedLinear) for layer in module.modules())
    return has_packed_layers or bool(getattr(module, "hf_quantizer", None))
