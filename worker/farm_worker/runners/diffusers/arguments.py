"""Chooses the pipeline for a window or a sample, and works out what to call it with."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from farm.spec import limits
from farm.spec.card import Card, InputKind, Options
from farm.spec.errors import InvalidRequest
from farm.spec.plan import Window, call_frames
from farm.spec.resolve import SAMPLING
from farm_worker.runners.diffusers import describe
from farm_worker.runners.diffusers.load import Pipeline, denoisers
from farm_worker.runners.diffusers.parameters import LENGTH_ARGUMENTS, RATE_ARGUMENTS
from farm_worker.runners.diffusers.siblings import Sibling, Siblings
from farm_worker.runners.runner import Pixels, Sample, WindowRequest
from farm_worker.runners.tensor_inputs import read_tensors

SAMPLE_SIDE = 64
SAMPLE_SECONDS = 1.0
SAMPLE_STRENGTH = 0.99
"""With less, a pipeline that starts from a picture might skip all of a sample's few steps."""
GRAY = (128, 128, 128)


class CallBuilder:
    def __init__(self, siblings: Siblings, card: Card, options: Options, device: torch.device) -> None:
        self._siblings = siblings
        self._card = card
        self._device = device
        rates = dict.fromkeys(RATE_ARGUMENTS, round(card.motion.fps)) if card.motion else {}
        self._defaults = options.defaults | rates | {"output_type": "pt"}

    def for_window(self, window: WindowRequest) -> tuple[Pipeline, dict[str, Any]]:
        sibling = self._choose(window)
        arguments = self.settings_of(window)
        for name, path in window.inputs.items():
            arguments[name] = self._read_input(name, path, sibling.inputs[name], window.window)
        if window.history is not None:
            arguments |= self._conditioning(window.history, window.window, arguments)
        return sibling.pipeline, arguments

    def settings_of(self, window: WindowRequest) -> dict[str, Any]:
        """The plain arguments: the request's, over the model's defaults."""
        request = window.request
        fields = {name: getattr(request, name) for name in SAMPLING}
        fields |= {"prompt": window.window.prompt, "num_frames": window.window.frames}
        fields |= {"width": window.width, "height": window.height}
        settings = self._defaults | request.params
        settings |= {
            name: fields[name] for name in fields if name in self._card.parameters and fields[name] is not None
        }
        if sound := self._card.sound:
            settings |= dict.fromkeys(LENGTH_ARGUMENTS, request.seconds)
            settings["initial_audio_sampling_rate"] = sound.sample_rate
        if "padding_mask_crop" in settings:
            settings["output_type"] = "pil"  # the only form in which diffusers pastes the crop back
        if request.format == "latents":
            settings["output_type"] = "latent"
        embedded_texts = {name.removesuffix("_embeds") for name in request.inputs if name.endswith("_embeds")}
        taken = self._choose(window).parameters.keys() - embedded_texts
        return {name: value for name, value in settings.items() if name in taken}

    def for_sample(self, sample: Sample) -> tuple[Pipeline, dict[str, Any]]:
        card = self._card
        main = self._siblings.main
        side = card.size_multiple * max(2, math.ceil(SAMPLE_SIDE / card.size_multiple))
        width, height = card.sizes[0] if card.sizes else (side, side)
        frames = call_frames(2, card.motion) if card.motion else 1
        arguments = self._defaults | {"prompt": sample.prompt, "num_inference_steps": sample.steps}
        arguments |= {
            "width": width,
            "height": height,
            "num_frames": frames,
            "strength": SAMPLE_STRENGTH,
        }
        if card.sound:
            arguments |= dict.fromkeys(LENGTH_ARGUMENTS, min(SAMPLE_SECONDS, card.sound.seconds))
        inputs = main.required_inputs | {"image"} if sample.with_optional_picture else main.required_inputs
        for name in inputs:
            picture = Image.new("RGB", (width, height), GRAY)
            arguments[name] = [picture] * frames if main.inputs[name] == "video" else picture
        return main.pipeline, {name: value for name, value in arguments.items() if name in main.parameters}

    def _choose(self, window: WindowRequest) -> Sibling:
        names = set(window.inputs)
        continuing = window.history is not None
        sibling = self._siblings.continuing if continuing else self._siblings.taking(names)
        if sibling is None or not names <= sibling.inputs.keys():
            raise InvalidRequest(f"inputs: {window.request.model} can't take {', '.join(sorted(names))} like this.")
        unused = window.request.params.keys() - sibling.parameters.keys()
        if unused and not continuing:
            raise InvalidRequest(f"params.{min(unused)}: It has no effect with these inputs. Leave it out.")
        return sibling

    def _read_input(self, name: str, path: Path, kind: InputKind, window: Window) -> Any:
        pipeline = self._siblings.main.pipeline
        dtype = next((denoiser.dtype for denoiser in denoisers(pipeline).values()), None)
        if path.suffix == ".safetensors":
            most_pixels = (self._card.limits.pixels or limits.PIXELS) * window.frames
            if "latents" in name:
                most_values = math.ceil(most_pixels * describe.latent_values_per_pixel(pipeline))
                return read_tensors(name, path, self._device, None, most_values)
            # A refiner takes another job's latents as its picture.
            return read_tensors(name, path, self._device, dtype, None if kind == "tensor" else 3 * most_pixels)
        values = np.load(path)
        if kind == "audio":
            samples = torch.from_numpy(values).to(self._device, dtype)
            return samples[None] if name.endswith("waveforms") else samples
        pictures = [Image.fromarray(frame).convert("L" if kind == "mask" else "RGB") for frame in values]
        if kind == "mask" and self._card.motion and len(pictures) == 1:
            return pictures * window.frames
        return pictures if kind == "video" or len(pictures) > 1 else pictures[0]

    def _conditioning(self, history: Pixels, window: Window, given: dict[str, Any]) -> dict[str, Any]:
        """The arguments that start a window from the frames before.

        Too short a history is held on its first frame. It replaces the start of a `given` video that is repainted.
        """
        pictures = [Image.fromarray(frame) for frame in history]
        pictures = [pictures[0]] * (window.overlap - len(pictures)) + pictures
        continuation = self._card.motion.continuation if self._card.motion else None
        style = continuation.style if continuation else "image"
        if style == "video":
            return {"video": [pictures]}
        if style == "masked_video":
            size = pictures[0].size
            video = given.get("video") or [Image.new("RGB", size, GRAY)] * window.frames
            mask = given.get("mask") or [Image.new("L", size, 255)] * window.frames
            known = len(pictures)
            return {"video": pictures + video[known:], "mask": [Image.new("L", size, 0)] * known + mask[known:]}
        return {"image": pictures[-1]}
