"""Builds a denoiser from a checkpoint, or says why the checkpoint isn't that denoiser's."""

import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import diffusers
import structlog
import torch
from accelerate import init_empty_weights  # type: ignore[import-untyped]
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from torch import Tensor, nn

from farm_worker.calls.device import raise_if_device_error
from farm_worker.runners.diffusers.checkpoints import safetensors_file
from farm_worker.runners.diffusers.checkpoints.packed_linear import PackedLinear
from farm_worker.runners.diffusers.checkpoints.stored import Floats, Stored
from farm_worker.runners.runner import InvalidModel
from farm_worker.runners.sources import tensor_files

log = structlog.get_logger()

Tensors = dict[str, Stored | Tensor]
WHOLE_CHECKPOINT_PREFIX = "model.diffusion_model."
ROWS_APART = 2**32
"""While a converter runs, a row's number is its tensor's times this, plus its own within the tensor."""
CONVERTER_ERRORS = (KeyError, ValueError, IndexError, RuntimeError)
REMEDY = "Check the file, and that `config` names the model that it was made from."


def read_denoiser(denoiser_class: Any, config_folder: Path, file: Path, dtype: torch.dtype) -> Any:
    """In a quantized file, the linear layers' weights stay as they are stored."""
    config = denoiser_class.load_config(config_folder)
    with init_empty_weights():
        model = denoiser_class.from_config(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    is_quantized = tensor_files.is_quantized(file)
    tensors = _without_prefix(_read(file))
    if not tensors.keys() >= shapes.keys():
        tensors = _in_diffusers_names(tensors, denoiser_class, config, keep_packed=is_quantized)
    _check_fit(tensors, shapes, f"{file.name} is no {denoiser_class.__name__} of this model's shape.")
    if unused := sorted(tensors.keys() - shapes.keys()):
        log.warning("The denoiser doesn't use some of the file's tensors.", count=len(unused), first=unused[0])

    kept_wide = set(model._keep_in_fp32_modules or ())
    values = {}
    for name, shape in shapes.items():
        tensor = tensors[name]
        own_dtype = torch.float32 if kept_wide & set(name.split(".")) else dtype
        if isinstance(tensor, Stored) and is_quantized and _stays_packed(model, name, tensor, own_dtype):
            _pack_layer(model, name.removesuffix(".weight"), tensor, own_dtype)
        else:
            values[name] = _values_of(tensor, own_dtype).reshape(shape).contiguous()
    model.load_state_dict(values, strict=False, assign=True)
    return model.eval()


def _read(file: Path) -> Tensors:
    if not tensor_files.is_gguf(file):
        return safetensors_file.read(file)
    from farm_worker.runners.diffusers.checkpoints import gguf_file  # other models are spared the library's import

    return gguf_file.read(file)


def _without_prefix(tensors: Tensors) -> Tensors:
    """Where the denoiser's names have a prefix, the other tensors are those of other components."""
    for prefix in (WHOLE_CHECKPOINT_PREFIX, "diffusion_model."):
        if own := {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}:
            return own
    return tensors


def _in_diffusers_names(tensors: Tensors, denoiser_class: Any, config: Any, *, keep_packed: bool) -> Tensors:
    """Run diffusers' converter. It renames and moves rows, so a packed matrix goes in as its rows' numbers."""
    convert = _converter_of(denoiser_class)
    if convert is None:
        return tensors
    prefix = WHOLE_CHECKPOINT_PREFIX if issubclass(denoiser_class, diffusers.UNet2DConditionModel) else ""
    matrices: list[Stored] = []
    checkpoint = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Stored):
            checkpoint[prefix + name] = tensor
        elif keep_packed and len(tensor.shape) == 2 and name.endswith(".weight"):
            checkpoint[prefix + name] = len(matrices) * ROWS_APART + torch.arange(tensor.shape[0])[:, None]
            matrices.append(tensor)
        else:
            checkpoint[prefix + name] = tensor.unpack(_lossless_dtype(tensor))
    try:
        converted = convert(checkpoint=checkpoint, config=config)
    except CONVERTER_ERRORS as error:
        raise_if_device_error(error)
        lack = f"It lacks {error}." if isinstance(error, KeyError) else "Its tensors have other names or shapes."
        raise InvalidModel(f"The file is no {denoiser_class.__name__}. {lack} {REMEDY}") from error
    return {name: _with_rows_restored(name, tensor, matrices) for name, tensor in converted.items()}


def _converter_of(denoiser_class: Any) -> Callable[..., dict[str, Tensor]] | None:
    for ancestor in denoiser_class.__mro__:
        if ancestor.__name__ in SINGLE_FILE_LOADABLE_CLASSES:
            return SINGLE_FILE_LOADABLE_CLASSES[ancestor.__name__]["checkpoint_mapping_fn"]  # type: ignore[no-any-return]
    return None


def _lossless_dtype(tensor: Stored) -> torch.dtype:
    if isinstance(tensor.encoding, Floats) and tensor.scale is None:
        return tensor.encoding.dtype if tensor.encoding.dtype.itemsize > 1 else torch.bfloat16
    return torch.float32


def _with_rows_restored(name: str, tensor: Tensor, matrices: list[Stored]) -> Stored | Tensor:
    if not matrices or tensor.dtype != torch.int64 or tensor.shape[1:] != (1,):
        return tensor
    numbers = tensor.flatten()
    sources = (numbers // ROWS_APART).unique()
    if len(sources) != 1:
        raise InvalidModel(f"Diffusers joins several quantized tensors to make {name}. Use the model's 16-bit file.")
    return matrices[int(sources[0])].rows(numbers % ROWS_APART)


def _check_fit(tensors: Tensors, shapes: dict[str, tuple[int, ...]], verdict: str) -> None:
    if missing := [name for name in shapes if name not in tensors]:
        lack = f"It lacks {len(missing)} of the {len(shapes)} tensors, such as {_some(missing)}."
        raise InvalidModel(f"{verdict} {lack} {REMEDY}")
    for name, wanted in shapes.items():
        tensor = tensors[name]
        if not _is_same_shape(tuple(tensor.shape), wanted):
            raise InvalidModel(f"{verdict} Its {name} is {list(tensor.shape)}, not {list(wanted)}. {REMEDY}")
        if name.endswith(".weight") and isinstance(tensor, Tensor) and not tensor.is_floating_point():
            cause = f"Its {name} is quantized to integers, in a way that isn't read."
            raise InvalidModel(f"{cause} {safetensors_file.OTHER_FILE}")


def _is_same_shape(given: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """GGUF has four axes at most and drops some of length 1, so only a matrix is sure to keep its shape."""
    if len(wanted) == 2 and 1 not in wanted:
        return [length for length in given if length != 1] == list(wanted)
    return math.prod(given) == math.prod(wanted)


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3])


def _stays_packed(model: nn.Module, name: str, tensor: Stored, dtype: torch.dtype) -> bool:
    """Whether it is a linear layer's weight, which would grow if it were unpacked."""
    path, _, kind = name.rpartition(".")
    if kind != "weight" or type(model.get_submodule(path)) is not nn.Linear or len(tensor.shape) != 2:
        return False
    return tensor.packed.nbytes < math.prod(tensor.shape) * dtype.itemsize


def _values_of(tensor: Stored | Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(tensor, Stored):
        return tensor.unpack(dtype)
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _pack_layer(model: nn.Module, path: str, weight: Stored, dtype: torch.dtype) -> None:
    has_bias = model.get_submodule(path).bias is not None
    model.set_submodule(path, PackedLinear(weight, has_bias=has_bias, compute_dtype=dtype))
