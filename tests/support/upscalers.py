"""A small trained upscaler, which enlarges four times."""

from pathlib import Path

TRAINED = Path(__file__).parents[1] / "data/realesr-animevideov3/x4.safetensors"
