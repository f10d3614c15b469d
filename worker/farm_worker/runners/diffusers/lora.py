"""LoRAs. Diffusers reads each file once; its layers are then kept apart, and put in only while a job wants them."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import safe_open

from farm.spec.errors import InvalidRequest
from farm_worker import blame
from farm_worker.calls import faults
from farm_worker.protocol import LoraFile
from farm_worker.runners.diffusers.load import DENOISER, Pipeline, modules

NAME = "farm"
KEPT = 16
"""Beside the pinned ones."""
HEADROOM_BYTES = 16 * 2**30
"""With less than this free on the device, the weights that a merge overwrites are kept on the host."""


@dataclass(frozen=True)
class Patch:
    part: str
    path: str
    layer: Any
    """PEFT's wrapper around the model's own layer."""


class Adapters:
    def __init__(self, pipeline: Pipeline, device: torch.device, changed: Callable[[torch.Tensor], None]) -> None:
        self._pipeline, self._device, self._changed = pipeline, device, changed
        self._parts = modules(pipeline)
        self._kept: OrderedDict[tuple[str, str | None], tuple[list[Patch], bool]] = OrderedDict()
        self._undo = ExitStack()

    def remove(self) -> None:
        self._undo.close()

    def apply(self, files: Sequence[LoraFile], merge: bool) -> None:
        """Merged into the denoisers' weights, a LoRA costs a call nothing, and leaves compiled code as it is."""
        if len({(file.sha256, file.expert) for file in files}) < len(files):
            raise InvalidRequest("loras: Two of them are the same file. Name it once, with the scales added up.")
        patches = [(patch, file.scale) for file in files for patch in self._patches(file)]
        roomy = faults.free_bytes(self._device) > HEADROOM_BYTES + sum(p.layer.weight.nbytes for p, _ in patches)
        try:
            for patch, scale in patches:
                patch.layer.set_scale(NAME, scale)
                if merge and DENOISER.search(patch.part) and not getattr(self._parts[patch.part], "hf_quantizer", None):
                    self._merge(patch.layer, roomy)
                else:
                    self._wrap(patch)
        except BaseException:
            self.remove()
            raise

    def _merge(self, layer: Any, roomy: bool) -> None:
        """Subtracting it again would leave rounding behind, so the old values are copied back."""
        base = layer.get_base_layer()
        for weight in base.parameters():
            self._undo.callback(self._restore, weight, weight.data.to(weight.device if roomy else "cpu", copy=True))
            self._changed(weight)
        _move(layer, base.weight.device)
        layer.merge(adapter_names=[NAME])
        layer.merged_adapters.clear()
        _move(layer, torch.device("cpu"))

    def _restore(self, weight: torch.Tensor, old: torch.Tensor) -> None:
        weight.data.copy_(old)
        self._changed(weight)

    def _wrap(self, patch: Patch) -> None:
        """As diffusers would have it. A second LoRA wraps the first."""
        part, layer = self._parts[patch.part], patch.layer
        self._undo.callback(setattr, layer, "base_layer", layer.base_layer)
        layer.base_layer = inner = part.get_submodule(patch.path)
        self._undo.callback(part.set_submodule, patch.path, inner)
        self._undo.callback(_move, layer, torch.device("cpu"))
        _move(layer, self._device)
        part.set_submodule(patch.path, layer)

    def _patches(self, file: LoraFile) -> list[Patch]:
        key = file.sha256, file.expert
        patches = self._kept.pop(key)[0] if key in self._kept else self._read(file)
        self._kept[key] = patches, file.pinned
        for old in [old for old, (_, pinned) in self._kept.items() if not pinned][:-KEPT]:
            del self._kept[old]
        return patches

    def _read(self, file: LoraFile) -> list[Patch]:
        names = safe_open(file.path, "pt").offset_keys()
        if any(name.endswith("dora_scale") for name in names):
            raise InvalidRequest(f"loras: {file.name} is a DoRA, whose magnitudes diffusers would drop.")
        # PEFT freezes the model, which would make compiled code compile again.
        thawed = [weight for part in self._parts.values() for weight in part.parameters() if weight.requires_grad]
        try:
            patches = self._load(file, {name.partition(".")[0] for name in names})
        except (ValueError, RuntimeError, KeyError, IndexError) as error:
            if blame.is_out_of_memory(error):
                raise
            raise InvalidRequest(f"loras: {file.name} doesn't fit this model. {blame.describe(error)[:300]}") from None
        finally:
            self._pipeline.unload_lora_weights()
            for weight in thawed:
                weight.requires_grad_(True)
        if not patches:
            advice = "If it was trained for this one, save it with the pipeline's save_lora_weights."
            raise InvalidRequest(
                f"loras: {file.name} names no layer of this model in a form that diffusers reads. {advice}"
            )
        for patch in patches:
            _move(patch.layer, torch.device("cpu"))
        return patches

    def _load(self, file: LoraFile, roots: set[str]) -> list[Patch]:
        """By its path, since its alpha may be in the file's header. `roots`: how its tensors' names begin."""
        low, reading = file.expert == "low", {"adapter_name": NAME, "use_safetensors": True}
        self._pipeline.load_lora_weights(str(file.path), **reading, **{"load_into_transformer_2": True} if low else {})
        if any(getattr(part, "_transformer_norm_layers", None) for part in self._parts.values()):
            raise ValueError("It replaces some of the model's own weights.")
        # A file that a denoiser saved by itself names no part, and the pipeline passes over it.
        denoiser = self._parts.get("transformer_2" if low else "transformer", self._parts.get("unet"))
        if not self._found() and denoiser is not None and roots <= dict(denoiser.named_children()).keys():
            denoiser.load_lora_adapter(str(file.path), prefix=None, _pipeline=self._pipeline, **reading)
        return self._found()

    def _found(self) -> list[Patch]:
        return [
            Patch(name, path, layer)
            for name, part in self._parts.items()
            for path, layer in part.named_modules()
            if isinstance(layer, BaseTunerLayer)
        ]


def _move(layer: Any, device: torch.device) -> None:
    for name, child in layer.named_children():
        if name != "base_layer":
            child.to(device)
