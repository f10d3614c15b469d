"""LoRAs.

Diffusers reads each file once; its layers are then kept apart, and put in only while a job wants
them.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import safe_open

from farm.spec.errors import InvalidRequest
from farm_worker import blame
from farm_worker.calls.device import free_bytes, raise_if_device_error
from farm_worker.protocol import LoraFile
from farm_worker.runners.diffusers.load import Pipeline, denoisers, is_quantized, modules

ADAPTER_NAME = "farm"
KEPT = 16
"""How many LoRAs stay in host memory, beside the pinned ones."""
HEADROOM_BYTES = 16 * 2**30
"""With less than this free on the device, the weights that a merge overwrites are kept on the host."""
HOST = torch.device("cpu")
OnChange = Callable[[torch.Tensor], None]


@dataclass(frozen=True)
class Patch:
    """One layer of a LoRA."""

    component: str
    path: str
    layer: Any
    """PEFT's wrapper around the model's own layer."""


class _Kept(NamedTuple):
    patches: list[Patch]
    pinned: bool


class Adapters:
    def __init__(self, pipeline: Pipeline, device: torch.device) -> None:
        self._pipeline = pipeline
        self._device = device
        self._components = modules(pipeline)
        self._mergeable = {name for name, denoiser in denoisers(pipeline).items() if not is_quantized(denoiser)}
        self._kept: OrderedDict[tuple[str, str | None], _Kept] = OrderedDict()
        self._undo = ExitStack()

    def remove(self) -> None:
        self._undo.close()

    def apply(self, files: Sequence[LoraFile], on_change: OnChange, *, merge: bool) -> None:
        """Put in all the files, or none.

        Merged into the denoisers' weights, a LoRA costs a call nothing.
        """
        if len({(file.sha256, file.expert) for file in files}) < len(files):
            raise InvalidRequest(
                "loras: Two of them are the same file. Name it once, with the scales added up.",
            )
        scaled = [(patch, file.scale) for file in files for patch in self._patches_of(file)]
        overwritten_bytes = sum(patch.layer.weight.nbytes for patch, _ in scaled)
        has_room = free_bytes(self._device) > HEADROOM_BYTES + overwritten_bytes
        try:
            for patch, scale in scaled:
                patch.layer.set_scale(ADAPTER_NAME, scale)
                if merge and patch.component in self._mergeable:
                    self._merge(patch.layer, on_change, back_up_on_host=not has_room)
                else:
                    self._wrap(patch)
        except BaseException:
            self.remove()
            raise

    def _merge(self, layer: Any, on_change: OnChange, *, back_up_on_host: bool) -> None:
        """The old values are kept to copy back, since subtracting the LoRA again would leave rounding behind."""
        base = layer.get_base_layer()
        for weight in base.parameters():
            backup = weight.data.to(HOST if back_up_on_host else weight.device, copy=True)
            self._undo.callback(_restore, weight, backup, on_change)
            on_change(weight)
        try:
            _move(layer, base.weight.device)
            layer.merge(adapter_names=[ADAPTER_NAME])
        finally:
            layer.merged_adapters.clear()
            _move(layer, HOST)

    def _wrap(self, patch: Patch) -> None:
        """Put the layer in as diffusers would. A second LoRA wraps the first."""
        component = self._components[patch.component]
        layer = patch.layer
        inner = component.get_submodule(patch.path)
        self._undo.callback(setattr, layer, "base_layer", layer.base_layer)
        self._undo.callback(component.set_submodule, patch.path, inner)
        self._undo.callback(_move, layer, HOST)
        layer.base_layer = inner
        _move(layer, self._device)
        component.set_submodule(patch.path, layer)

    def _patches_of(self, file: LoraFile) -> list[Patch]:
        key = (file.sha256, file.expert)
        patches = self._kept.pop(key).patches if key in self._kept else self._read(file)
        self._kept[key] = _Kept(patches, file.pinned)
        unpinned = [key for key, kept in self._kept.items() if not kept.pinned]
        for oldest in unpinned[:-KEPT]:
            del self._kept[oldest]
        return patches

    def _read(self, file: LoraFile) -> list[Patch]:
        tensor_names = safe_open(file.path, "pt").offset_keys()
        if any(name.endswith("dora_scale") for name in tensor_names):
            raise InvalidRequest(
                f"loras: {file.name} is a DoRA, whose magnitudes diffusers would drop.",
            )
        # PEFT freezes the model, which would make compiled code compile again.
        weights = (weight for component in self._components.values() for weight in component.parameters())
        unfrozen = [weight for weight in weights if weight.requires_grad]
        try:
            patches = self._load(file, tensor_names)
        except (ValueError, RuntimeError, KeyError, IndexError) as error:
            raise_if_device_error(error)
            raise InvalidRequest(
                f"loras: {file.name} doesn't fit this model. {blame.describe(error)[:300]}",
            ) from None
        finally:
            self._pipeline.unload_lora_weights()
            for weight in unfrozen:
                weight.requires_grad_(requires_grad=True)
        if not patches:
            cause = f"{file.name} names no layer of this model in a form that diffusers reads."
            remedy = "If it was trained for this one, save it with the pipeline's save_lora_weights."
            raise InvalidRequest(f"loras: {cause} {remedy}")
        for patch in patches:
            _move(patch.layer, HOST)
        return patches

    def _load(self, file: LoraFile, tensor_names: list[str]) -> list[Patch]:
        """Have diffusers load a file.

        It gets the path, since the LoRA's alpha may be in the file's header.
        """
        settings = {"adapter_name": ADAPTER_NAME, "use_safetensors": True}
        if file.expert == "low":
            self._pipeline.load_lora_weights(
                str(file.path),
                load_into_transformer_2=True,
                **settings,
            )
            denoiser = self._components.get("transformer_2")
        else:
            self._pipeline.load_lora_weights(str(file.path), **settings)
            denoiser = self._components.get("transformer", self._components.get("unet"))
        if any(getattr(component, "_transformer_norm_layers", None) for component in self._components.values()):
            raise ValueError("It replaces some of the model's own weights.")
        # A file that a denoiser saved by itself names no component, and the pipeline passes over
        # it.
        roots = {name.partition(".")[0] for name in tensor_names}
        if not self._find_patches() and denoiser is not None and roots <= dict(denoiser.named_children()).keys():
            denoiser.load_lora_adapter(
                str(file.path),
                prefix=None,
                _pipeline=self._pipeline,
                **settings,
            )
        return self._find_patches()

    def _find_patches(self) -> list[Patch]:
        return [
            Patch(name, path, layer)
            for name, component in self._components.items()
            for path, layer in component.named_modules()
            if isinstance(layer, BaseTunerLayer)
        ]


def _restore(weight: torch.Tensor, backup: torch.Tensor, on_change: OnChange) -> None:
    weight.data.copy_(backup)
    on_change(weight)


def _move(layer: Any, device: torch.device) -> None:
    """Move the LoRA's own weights, and not the model's."""
    for name, child in layer.named_children():
        if name != "base_layer":
            child.to(device)
