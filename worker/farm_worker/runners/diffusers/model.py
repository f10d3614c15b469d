"""A model's shared weights, and the form that they are in: where, how compiled, with which LoRAs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from diffusers import ModelMixin

from farm.spec.card import Options
from farm.spec.errors import SetupError
from farm.spec.memory_mode import MemoryMode
from farm.spec.request import Quality
from farm_worker.calls import seam
from farm_worker.calls.job_thread import on_loop_thread
from farm_worker.calls.seam import Call
from farm_worker.calls.task import Setting
from farm_worker.runners.diffusers import load
from farm_worker.runners.diffusers.load import Pipeline
from farm_worker.runners.diffusers.lora import Adapters
from farm_worker.runners.diffusers.memory import Placement
from farm_worker.runners.diffusers.prompts import PromptCache
from farm_worker.speed.accelerator import Accelerator
from farm_worker.speed.decoder import Decoder
from farm_worker.speed.means import choose_means


class Model:
    def __init__(
        self, pipeline: Pipeline, options: Options, device: torch.device, compile: bool, note: Callable[[str], None]
    ) -> None:
        self._denoisers = load.denoisers(pipeline)
        self._cacheable = [denoiser for denoiser in self._denoisers.values() if hasattr(denoiser, "enable_cache")]
        if options.block_cache and not self._cacheable:
            raise SetupError("block_cache: Diffusers has none for this model. `fast` works without one.")
        self._block_cache = options.block_cache and load.configured(options.block_cache)
        self._perturbs = hasattr(pipeline, "set_pag_applied_layers")
        for name, module in load.modules(pipeline).items():
            if name in self._denoisers:
                seam.install(name, module, device)
            elif name != "vae":
                vars(module)["_call_impl"] = partial(on_loop_thread, module._call_impl)
        self.placement = Placement(pipeline, options, device)
        means = choose_means(options, compile, self.placement.offload, device, note)
        self.accelerator = Accelerator(self._denoisers, means, device, note)
        self.prompts = PromptCache(load.modules(pipeline))
        self._adapters = Adapters(pipeline, device, self.accelerator.weight_changed)
        self._vae = vae = pipeline.components.get("vae")
        self._decoder = Decoder(vae, pipeline, options, means, note) if isinstance(vae, ModelMixin) else None
        self._setting: Setting | None = Setting()

    def adopt(self, setting: Setting) -> None:
        if setting != self._setting:
            self._setting = None
            self._adapters.remove()
            self.accelerator.use(setting.quality)
            if setting.loras:
                self._adapters.apply(setting.loras, merge=self.accelerator.compiled and setting.quality != "exact")
            self._setting, self.prompts.loras = setting, setting.loras

    def launch(self, call: Call, short: bool) -> Callable[[], Any]:
        return self.accelerator.launch(call, short)

    def park(self) -> None:
        self.adopt(Setting())
        self._release()
        self.placement.park()

    def _release(self) -> None:
        self.accelerator.release()
        self.prompts.clear()
        if self._decoder:
            self._decoder.release()

    def needs_solitude(self, setting: Setting, memory_mode: MemoryMode) -> bool:
        caches = bool(self._block_cache) and setting.quality == "fast"
        return caches or self._perturbs or memory_mode >= MemoryMode.ALONE or self.placement.offload != "none"

    @contextmanager
    def lent(self, setting: Setting, memory_mode: MemoryMode, quality: Quality) -> Iterator[dict[str, Any]]:
        """For one pipeline call, however that ends. Gives the parts that stand in for the pipeline's own."""
        with ExitStack() as undo:
            if self.placement.offloads(memory_mode):
                self._release()
            undo.enter_context(self.placement.sparing(memory_mode, quality == "exact"))
            if self._decoder:
                undo.callback(self._narrow_vae, self._vae.dtype)
            for denoiser in self._denoisers.values() if self._perturbs else []:
                undo.callback(denoiser.set_attn_processor, denoiser.attn_processors)
            for denoiser in self._cacheable if self._block_cache and setting.quality == "fast" else []:
                denoiser.enable_cache(self._block_cache)
                undo.callback(denoiser.disable_cache)
            yield {"vae": self._decoder.stand_in(setting.quality == "exact")} if self._decoder else {}

    def _narrow_vae(self, dtype: torch.dtype) -> None:
        """SDXL widens the shared VAE to decode, and leaves it so if that fails."""
        if self._vae.dtype != dtype:
            self._vae.to(dtype)
