"""Serves the model on the farm. This is all the code that knows of the farm."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from farm.spec.errors import InvalidRequest
from farm_worker.runners.torch_runner import Description, Job, Output, TorchRunner
from kv_painter import model


class Painter(TorchRunner):
    denoiser_names = ("flow",)

    def load(self, source: Path) -> torch.nn.ModuleDict:
        modules = model.build()
        modules.load_state_dict(load_file(source))
        return modules

    def describe(self) -> Description:
        return Description(
            defaults={"prompt": "", "num_inference_steps": 20},
            inputs={"prompt_embeds": "tensor"},  # an input of this name stands in for the prompt
            sizes=[(model.SIDE, model.SIDE)],
            outputs_latents=True,
        )

    def generate(self, job: Job) -> Output:
        cache = self._cache_of(job)
        if job.wants_latents:
            return Output(latents=cache)

        shape = (1, 3, model.SIDE, model.SIDE)
        picture = torch.randn(shape, generator=job.generator, device=job.generator.device).to(cache)
        count = job.settings["num_inference_steps"]
        for step in job.steps(count):
            noise_level = torch.full((1,), 1 - step / count).to(cache)
            clean = self.modules["flow"](picture, noise_level, cache)
            picture = picture + (clean - picture) / (count - step)
        return Output(frames=(picture.float() / 2 + 0.5).clamp(0, 1))

    def _cache_of(self, job: Job) -> torch.Tensor:
        """The key-value cache that another job made, or else that of this job's prompt."""
        if "prompt_embeds" in job.inputs:
            cache = job.inputs["prompt_embeds"]
            if cache.shape != (1, *model.CACHE_SHAPE):
                raise InvalidRequest("inputs.prompt_embeds: Give a job of this model, in the format `latents`.")
            return cache
        tokens = model.tokenize(job.settings["prompt"])
        if len(tokens) > model.PROMPT_BYTES:
            raise InvalidRequest(f"prompt: The limit is {model.PROMPT_BYTES} bytes.")
        return self.modules["reader"](tokens[None].to(self.device))
