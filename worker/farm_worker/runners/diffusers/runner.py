"""The runner for diffusers pipelines, standard and modular. It calls them unmodified."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import diffusers
import torch
import transformers

from farm.models import presets
from farm.spec.card import Options
from farm.spec.errors import InvalidRequest
from farm.spec.request import JobRequest
from farm.spec.resolve import FIELDS
from farm_worker.calls.device import half_dtype
from farm_worker.calls.steps import Steps
from farm_worker.protocol import Snapshot
from farm_worker.runners.diffusers import calling, describe, load, results, siblings
from farm_worker.runners.diffusers.arguments import CallBuilder
from farm_worker.runners.diffusers.long_prompts import PromptReader, PromptReading, texts_among
from farm_worker.runners.diffusers.lora import Adapters
from farm_worker.runners.diffusers.placement import Placement
from farm_worker.runners.diffusers.side_models import SideModels
from farm_worker.runners.diffusers.text_cache import TextEncoderCache
from farm_worker.runners.runner import InvalidModel, Output, Runner, Sample, WindowRequest
from farm_worker.speed.decoder import Decoder
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.recipe_book import Traits

# Less the build tag, such as +cu130, since workers on other hardware may take a job over.
VERSIONS = [library.__version__.partition("+")[0] for library in (torch, diffusers, transformers)]


class DiffusersRunner(Runner):
    library_versions = VERSIONS
    denoisers: dict[str, Any]

    def __init__(self, snapshot: Snapshot, options: Options, device: torch.device, note: Callable[[str], None]) -> None:
        self.options = presets.effective_options(snapshot.index, snapshot.parts, options)
        self._device = device
        self.pipeline = load.read_pipeline(snapshot, self.options, device)
        self.denoisers = load.denoisers(self.pipeline)
        self.siblings = siblings.find_siblings(self.pipeline, self.options)
        self.card = describe.describe(self.siblings, self.options, snapshot.revision)
        self.takes_optional_picture = "image" in self.siblings.main.optional_inputs
        self._builder = CallBuilder(self.siblings, self.card, self.options, device)
        self._sample_rate = describe.sample_rate(self.pipeline)
        self._block_cache = self._configure_block_cache()

        modules = load.modules(self.pipeline)
        side_models = {name: module for name, module in modules.items() if name not in (*self.denoisers, "vae")}
        self._side_models = SideModels(side_models)
        self._adapters = Adapters(self.pipeline, device)
        self._adapters.bind(snapshot.loras)
        self._placement = Placement(self.pipeline, self.options, device)
        self._text_cache = TextEncoderCache(modules)
        self._prompt_reader = PromptReader(self.pipeline)
        self._vae = self.pipeline.components.get("vae")
        self._decoder = self._make_decoder(note)
        self.traits = Traits(
            weights_bytes=self._placement.weights_bytes,
            offload=self._placement.offload,
            can_offload=self._placement.can_offload,
            quantized=any(load.is_quantized(denoiser) for denoiser in self.denoisers.values()),
            alters_denoisers=hasattr(self.pipeline, "set_pag_applied_layers"),
            can_halve_vae=self._can_halve_vae(options, device),
        )

    def render(self, window: WindowRequest, recipe: Recipe, steps: Steps) -> Output:
        request = window.request
        pipeline, arguments = self._builder.for_window(window)
        arguments["generator"] = _seeded_generator(window.seed, request.generator_device)
        sequence_length = self._setting("max_sequence_length", arguments)
        with self._prompt_reader.reading(arguments, sequence_length) as reading:

            def check_request(scheduler: Any) -> None:
                self._check_texts(window, texts_among(arguments), reading)
                _check_schedule(request, scheduler)

            result = calling.call(pipeline, arguments, steps, self._stand_ins(recipe), self._device, check_request)
            if not steps.position.run:  # the pipeline has no progress bar
                check_request(scheduler=None)
        if request.format == "latents":
            return results.latents_of(result)
        return results.output_of(result, self.card, self._sample_rate)

    def render_sample(self, sample: Sample, recipe: Recipe, steps: Steps) -> Output:
        pipeline, arguments = self._builder.for_sample(sample)
        arguments["generator"] = _seeded_generator(sample.seed, "cpu")
        result = calling.call(pipeline, arguments, steps, self._stand_ins(recipe), self._device)
        return results.output_of(result, self.card, self._sample_rate)

    def settings_of(self, window: WindowRequest) -> Mapping[str, Any]:
        return self._builder.settings_of(window)

    def move_to_device(self) -> None:
        self._placement.move_to_device()

    def move_to_host(self) -> None:
        self._placement.move_to_host()

    @contextmanager
    def rendering(self, recipe: Recipe) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(self._placement.saving_memory(recipe))
            undo.enter_context(self._side_models.running_by(recipe))
            if self._decoder:
                undo.callback(self._restore_vae_dtype, _dtype_of(self._vae))
            if self.traits.alters_denoisers:
                for denoiser in self.denoisers.values():
                    undo.callback(denoiser.set_attn_processor, denoiser.attn_processors)
            if recipe.block_cache:
                for denoiser in self._cacheable_denoisers():
                    denoiser.enable_cache(self._block_cache)
                    undo.callback(denoiser.disable_cache)
            yield

    def release(self) -> None:
        self._text_cache.clear()
        self._side_models.release()
        if self._decoder:
            self._decoder.release()

    def apply_loras(self, recipe: Recipe, on_change: Callable[[torch.Tensor], None]) -> None:
        self._adapters.apply(
            recipe.loras, on_change, merge=recipe.merged_loras, fair_rounding=recipe.fair_lora_rounding
        )
        self._text_cache.loras = recipe.loras

    def remove_loras(self) -> None:
        self._adapters.remove()
        self._text_cache.loras = ()

    def _setting(self, name: str, arguments: Mapping[str, Any]) -> Any:
        """An argument as it is given, or else the pipeline's default."""
        parameter = self.siblings.main.parameters.get(name)
        return arguments.get(name, parameter.default if parameter else None)

    def _check_texts(self, window: WindowRequest, texts: dict[str, str], reading: PromptReading) -> None:
        """Refuse a user's text that the model would cut short.

        The first window answers for every scene.
        """
        scenes = window.request.scenes or []
        if window.window.played.start == 0 and "prompt" in texts:
            for number, scene in enumerate(scenes):
                reading.require_read_whole(f"scenes.{number}.prompt", scene.prompt, like=texts["prompt"])
        for name, text in texts.items():
            parameter = self.card.parameters.get(name)
            if parameter and text != parameter.default:
                reading.require_read_whole(name if name in FIELDS else f"params.{name}", text)

    def _stand_ins(self, recipe: Recipe) -> dict[str, Any]:
        """The components that a job's copy of the pipeline has in place of the pipeline's own."""
        return {"vae": self._decoder.stand_in(recipe, self.verifier)} if self._decoder else {}

    def _cacheable_denoisers(self) -> list[Any]:
        return [denoiser for denoiser in self.denoisers.values() if hasattr(denoiser, "enable_cache")]

    def _configure_block_cache(self) -> Any:
        if self.options.block_cache is None:
            return None
        if not self._cacheable_denoisers():
            raise InvalidModel("block_cache: Diffusers has none for this model. `fast` works without one.")
        return load.configured(self.options.block_cache)

    def _make_decoder(self, note: Callable[[str], None]) -> Decoder | None:
        vae = self._vae
        if not isinstance(vae, diffusers.ModelMixin):
            return None
        if self.options.vae_tiling and not hasattr(vae, "use_tiling"):
            raise InvalidModel("vae_tiling: This model's VAE can't do that.")
        if self.options.vae_slicing and not hasattr(vae, "use_slicing"):
            raise InvalidModel("vae_slicing: This model's VAE can't do that.")
        return Decoder(vae, self._half_vae_dtype(), note)

    def _half_vae_dtype(self) -> torch.dtype:
        """A pipeline that widens its VAE to decode does so because float16 overflows in it."""
        overflows = hasattr(self.pipeline, "upcast_vae") and self._vae.config.get("force_upcast")
        return torch.bfloat16 if overflows or self._vae.dtype == torch.bfloat16 else torch.float16

    def _can_halve_vae(self, own_options: Options, device: torch.device) -> bool:
        """Only a VAE of pictures may be halved. In sound, rounding is heard as noise."""
        if self._decoder is None:
            return False
        if own_options.component_dtypes.get("vae", own_options.dtype) == "float32":
            return False  # the admin chose that, where the family's default would only suggest it
        if self._half_vae_dtype() == torch.bfloat16 and half_dtype(device) != torch.bfloat16:
            return False
        decodes_spectrograms = getattr(self.pipeline, "vocoder", None) and not hasattr(self.pipeline, "audio_vae")
        return not decodes_spectrograms and any(weight.ndim > 3 for weight in self._vae.parameters())

    def _restore_vae_dtype(self, dtype: torch.dtype) -> None:
        """SDXL widens the shared VAE to decode, and leaves it so if that fails."""
        if _dtype_of(self._vae) != dtype:
            self._vae.to(dtype)


def _dtype_of(module: torch.nn.Module) -> torch.dtype:
    """Diffusers' own property looks through every layer first."""
    return next(weight.dtype for weight in module.parameters() if weight.is_floating_point())


def _check_schedule(request: JobRequest, scheduler: Any) -> None:
    """Looking waits for the GPU, so a request with no `params` is spared it."""
    if request.params and not calling.has_finite_schedule(scheduler):
        names = ", ".join(f"params.{name}" for name in sorted(request.params))
        cause = "The noise schedule comes out non-finite (NaN)."
        raise InvalidRequest(f"{names}: {cause} Give other values.")


def _seeded_generator(seed: int, device: str) -> torch.Generator:
    """Some pipelines draw from the global generators too, so those are seeded as well.

    `torch.manual_seed` would take a millisecond to note the seed for kinds of device that aren't there.
    """
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(seed)
    return torch.Generator(device).manual_seed(seed)
