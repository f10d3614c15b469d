"""Writes a denoiser's tensors as quantized files. Each writer returns the values that its file stands for."""

import gguf
import torch
from safetensors.torch import save_file

FP8_MAX = 448


def is_matrix(name, tensor):
    return name.endswith(".weight") and tensor.ndim == 2


def write_gguf(path, tensors, kind=gguf.GGMLQuantizationType.Q8_0):
    """As ComfyUI's tools do: a matrix is in blocks, reshaped if its rows don't suit them, and the rest is as it was."""
    writer = gguf.GGUFWriter(path, "wan")
    block, _ = gguf.GGML_QUANT_SIZES[kind]
    values = {}
    for name, tensor in tensors.items():
        array = tensor.float().numpy()
        if is_matrix(name, tensor) and array.size % block == 0:
            if array.shape[1] % block:
                writer.add_array(f"comfy.gguf.orig_shape.{name}", list(array.shape))
                array = array.reshape(-1, block)
            blocks = gguf.quantize(array, kind)
            writer.add_tensor(name, blocks, raw_dtype=kind)
            array = gguf.dequantize(blocks, kind)
        else:
            writer.add_tensor(name, array[0] if name.endswith("modulation") else array)  # llama.cpp drops that axis
        values[name] = torch.from_numpy(array).reshape(tensor.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


def write_fp8(path, tensors, scale_name="scale_weight", prefix="", dtype=torch.float8_e4m3fn, *, by_row=False):
    stored = {"scaled_fp8": torch.zeros(2, dtype=dtype)}
    values = dict(tensors)
    for name, tensor in tensors.items():
        stored[name] = tensor.contiguous()
        if is_matrix(name, tensor):
            scale = (tensor.abs().amax(1, keepdim=True) if by_row else tensor.abs().max()).float() / FP8_MAX
            stored[name] = (tensor / scale).to(dtype)
            stored[name.removesuffix("weight") + scale_name] = scale
            stored[name.removesuffix("weight") + "scale_input"] = torch.tensor(0.5)
            values[name] = stored[name].float() * scale
    save_file({prefix + name: tensor for name, tensor in stored.items()}, path)
    return values
