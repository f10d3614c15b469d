"""Names the files by which the supervisor and the engine pass an attempt's inputs and results."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Workspace:
    """The folder of one attempt.

    Whoever reads a chunk or a window deletes it, which is how the writer sees lag.
    """

    path: Path

    def decoded_input(self, name: str) -> Path:
        """An input as the engine reads it.

        Pictures, masks and video are uint8 frames by height by width by RGB, of the size to render. Sound is float32
        channels by time, at the card's sample rate.
        """
        return self.path / f"input-{name}.npy"

    def excerpt(self, name: str, window: int) -> Path:
        """One window's stretch of an input that is decoded a window at a time. It is there only once it is whole."""
        return self.path / f"excerpt-{window}-{name}.npy"

    def tensors(self, name: str) -> Path:
        """A tensor input, as the user gave it."""
        return self.path / f"input-{name}.safetensors"

    def replay(self, first_call: int) -> Path:
        return self.path / f"replay-{first_call}.safetensors"

    def replays(self) -> dict[int, Path]:
        return {int(path.stem.removeprefix("replay-")): path for path in self.path.glob("replay-*.safetensors")}

    def chunk(self, window: int, first_call: int) -> Path:
        return self.path / f"chunk-{window}-{first_call}.safetensors"

    def frames(self, window: int) -> Path:
        return self.path / f"frames-{window}.npy"

    def latents(self, window: int) -> Path:
        """In place of the frames, for the format `latents`."""
        return self.path / f"latents-{window}.safetensors"

    def preview(self, number: int) -> Path:
        """One uint8 frame."""
        return self.path / f"preview-{number}.npy"

    def carry(self, window: int) -> Path:
        return self.path / f"carry-{window}.npz"

    def sound(self, window: int) -> Path:
        """Beside the frames, or alone if the model makes only sound."""
        return self.path / f"sound-{window}.npz"
