"""What a worker found when it compared a model's speed-ups with the stock path."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from farm.spec.card import Model
from farm.spec.values import Value

SPEED_UP_TITLES = {
    "compiled": "Compiled blocks",
    "rewrites": "Cheaper formulas",
    "attention_kernel": "Attention kernel",
    "fp8_linear": "FP8 linear layers",
    "fp8_attention": "FP8 attention",
    "split_tokens": "Tokens split between GPUs",
    "cuda_graphs": "CUDA graphs",
    "half_vae": "Half-precision VAE",
    "compiled_vae": "Compiled VAE",
    "merged_loras": "Merged LoRAs",
}
MOST_BLOCKS_NAMED = 4
Phase = Literal["early", "late"]


class Check(Value):
    """One speed-up, compared with the stock path."""

    speed_up: str = Field(description="Such as `compiled`, `fp8_linear` or `half_vae`.")
    error: float | None = Field(description="Relative L2 distance. Null if it raised or was not finite.")
    tolerance: float
    kept: bool
    reason: str | None = Field(None, description="Why it was dropped.")
    blocks: list[str] = Field([], description="If it was kept: the blocks that alone run without it.")
    raised: bool = Field(False, description="It raised an error, so it is tried again later, and by each worker.")

    @property
    def title(self) -> str:
        return SPEED_UP_TITLES.get(self.speed_up, self.speed_up.replace("_", " ").capitalize())

    @property
    def outcome(self) -> str:
        """Whether it is used and, if not, why."""
        if not self.kept:
            return f"Dropped. {self.reason or ''}".strip()
        if not self.blocks:
            return "Kept"
        named = ", ".join(self.blocks[:MOST_BLOCKS_NAMED])
        unnamed = len(self.blocks) - MOST_BLOCKS_NAMED
        return f"Kept, except in {named} and {unnamed} more" if unnamed > 0 else f"Kept, except in {named}"


class Verdict(Value):
    """The checks of one part of a model, at one quality, on one kind of GPU."""

    revision: str = Field(description="Of the weights, as on the card.")
    gpu: str
    libraries: str
    part: str = Field(description="A denoiser's name, or `vae`.")
    quality: str
    key: str = Field(description="A digest of all that the verdict depends on.")
    checks: list[Check]
    seconds: float = Field(description="How long verifying took, with any compiling.")
    phases: list[Phase] = Field([], description="The steps at which it has been verified.")

    @property
    def raised(self) -> bool:
        return any(check.raised for check in self.checks)


class ModelDetails(Model):
    verdicts: list[Verdict] = Field(description="On the present weights and options, oldest first.")


def latest(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """Choose the verdicts to show, given all from oldest to newest.

    Verdicts that differ only in what isn't shown, such as the LoRAs, would repeat each other. Of those, the newest
    with each set of outcomes stays.
    """
    chosen = {}
    for verdict in verdicts:
        outcomes = tuple((check.speed_up, check.kept, tuple(check.blocks)) for check in verdict.checks)
        chosen[verdict.gpu, verdict.libraries, verdict.quality, verdict.part, outcomes] = verdict
    return [chosen[key] for key in sorted(chosen) if chosen[key].checks]


def percent(error: float | None) -> str:
    """Spell a relative error to two significant digits."""
    if error is None:
        return "failed"
    if 0 < error < 1e-6:
        return "<0.0001%"
    return f"{float(f'{error * 100:.2g}'):g}%"
