"""A model that is loaded, probed and ready for jobs: its runner, and what the engine keeps around that."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from farm.host import compiler
from farm.spec.model_config import ModelConfig
from farm_worker.calls import seam
from farm_worker.calls.alterations import Alterations
from farm_worker.calls.batch_sizer import BatchSizer
from farm_worker.calls.loop import Loop
from farm_worker.engine.cold_start import EAGER_JOBS, ColdStart
from farm_worker.engine.probe import probe
from farm_worker.protocol import Configure, Loaded, Note, Pulse, Report, Start, Verified
from farm_worker.runners.runner import Runner
from farm_worker.speed.executor import LocalExecutor
from farm_worker.speed.recipe import STOCK, Recipe
from farm_worker.speed.recipe_book import RecipeBook
from farm_worker.speed.verifying.verifier import Verifier


class LoadedModel:
    """Making one moves the model to the device, and probes it unless its card already says what it can do."""

    def __init__(
        self,
        runner: Runner,
        config: ModelConfig,
        settings: Configure,
        device: torch.device,
        send: Callable[[Report], None],
    ) -> None:
        def note(text: str) -> None:
            send(Note(text))

        self.runner = runner
        self.version = config.version
        self.device = device
        for name, denoiser in runner.denoisers.items():
            seam.install(name, denoiser, device)
        self.verifier = Verifier(
            runner.card.revision,
            device,
            publish=lambda verdict: send(Verified(config.name, verdict)),
            note=note,
            pulse=lambda: send(Pulse()),
        )
        runner.verifier = self.verifier
        self.executor = LocalExecutor(runner.denoisers, runner, self.verifier, note)
        self.on_device = False
        self.move_to_device()

        # On a CPU the compiler costs more than a small job takes.
        worth_compiling = device.type == "cuda" and runner.options.compile and not compiler.find_fault()
        compile = settings.compile == "on" or (settings.compile == "auto" and worth_compiling)
        self.recipes = RecipeBook(runner.denoisers, runner.traits, runner.options, device, note, compile=compile)

        # A video takes longer than compiling does, and must resume to the same file on any worker.
        starts_eagerly = settings.compile == "auto" and runner.card.motion is None
        self.cold_start = ColdStart(EAGER_JOBS if starts_eagerly else 0)

        if config.card and config.card.revision == runner.card.revision:
            abilities = config.card.abilities
        else:
            abilities = probe(runner, device)
        weights_mb = runner.traits.weights_bytes // 2**20
        self.card = runner.card.model_copy(update={"abilities": abilities, "weights_mb": weights_mb})

        device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self.identity = (
            Loaded(config, self.card).model_fingerprint,
            device_name,
            runner.traits.offload,
            *runner.library_versions,
        )
        """Engines that agree on this may compute each other's calls."""
        self.alterations = {name: Alterations(denoiser) for name, denoiser in runner.denoisers.items()}

        stacks = abilities.stacks and runner.traits.offload != "model"
        sizer = BatchSizer(settings.max_batch if stacks else 1, compiled=compile)
        self.loop: Loop[Recipe] = Loop(device, sizer, self.executor, note)

    def recipe_for(self, start: Start) -> Recipe:
        """Choose the recipe of a job that is starting."""
        usual = self.recipes.resolve(start.request.quality, self.card.abilities, start.memory_mode, start.loras)
        return self.cold_start.recipe_for(start, usual)

    def missing_bytes(self, recipe: Recipe) -> int:
        """What a job with that recipe needs on the device that isn't there yet."""
        weights = 0 if self.on_device else self.runner.traits.weights_bytes
        return weights + self.executor.missing_bytes(recipe)

    def move_to_device(self) -> None:
        """Move the whole model, or none of it."""
        try:
            self.runner.move_to_device()
        except RuntimeError:
            self.runner.move_to_host()
            raise
        self.on_device = True

    def park(self) -> None:
        """Move the model to host memory. Its jobs lose nothing."""
        self.executor.prepare(STOCK)
        self._release()
        self.runner.move_to_host()
        self.on_device = False

    @contextmanager
    def rendering(self, recipe: Recipe) -> Iterator[None]:
        """Around one window."""
        if recipe.offloaded:
            self._release()  # the weights are about to move
        with self.runner.rendering(recipe):
            yield

    def _release(self) -> None:
        self.executor.release()
        self.runner.release()
