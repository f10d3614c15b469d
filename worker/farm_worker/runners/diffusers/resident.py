"""A model that is loaded, probed and ready for jobs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from farm.models import presets
from farm.spec.card import Card
from farm.spec.model_config import ModelConfig
from farm_worker.calls.batch_sizer import BatchSizer
from farm_worker.calls.loop import Loop
from farm_worker.protocol import Configure, Note, Sender
from farm_worker.runners.diffusers import describe, load
from farm_worker.runners.diffusers.model import Model
from farm_worker.runners.diffusers.parameters import RATE_ARGUMENTS
from farm_worker.runners.diffusers.probe import probe
from farm_worker.runners.diffusers.variants import Variant, continuer, variants
from farm_worker.runners.sources.fetch import Snapshot


@dataclass(frozen=True)
class Resident:
    version: int
    card: Card
    variants: list[Variant]
    continuer: Variant
    fixed: dict[str, Any]
    """Arguments of every call that takes them, unless a request overrides them."""
    sound_rate: int | None
    block_cached: bool
    device: torch.device
    model: Model
    pace: BatchSizer
    loop: Loop


def load_resident(
    entry: ModelConfig,
    snapshot: Snapshot,
    device: torch.device,
    config: Configure,
    send: Sender,
    make_room: Callable[[int], None],
) -> Resident:
    def note(text: str) -> None:
        send(Note(text))

    options = presets.effective_options(snapshot.index, snapshot.parts, entry.options)
    pipeline = load.read_pipeline(snapshot, options, device)
    found = variants(pipeline, options)
    going_on = continuer(found[0], options)
    card = describe.describe(found, going_on, options, snapshot.revision)
    # On a CPU the compiler costs more than a small job takes.
    compiles = config.compile == "on" or (config.compile == "auto" and device.type == "cuda" and options.compile)
    model = Model(pipeline, options, device, compiles, note)
    make_room(model.placement.weights_bytes)
    model.placement.enter()

    rates = {name: round(card.motion.fps) for name in RATE_ARGUMENTS} if card.motion else {}
    fixed = options.defaults | rates | {"output_type": "pt"}
    probed = entry.card.abilities if entry.card and entry.card.revision == card.revision else None
    abilities = probed or probe(found[0], card, fixed, model, device)
    most = config.max_batch if abilities.stacks and model.placement.offload == "none" else 1
    pace = BatchSizer(most, compiles)
    return Resident(
        version=entry.version,
        card=card.model_copy(update={"abilities": abilities, "weights_mb": model.placement.weights_bytes // 2**20}),
        variants=found,
        continuer=going_on,
        fixed=fixed,
        sound_rate=describe.sound_rate(pipeline),
        block_cached=bool(options.block_cache),
        device=device,
        model=model,
        pace=pace,
        loop=Loop(device, pace, model, note),
    )
