"""Trains the model on drawn shapes, and saves its weights: python -m kv_painter.train FILE [STEPS]"""

import sys
from itertools import product

import torch
from safetensors.torch import save_file
from torch.nn import functional

from kv_painter import model

COLOURS = {"red": (1, -1, -1), "green": (-1, 1, -1), "blue": (-1, -1, 1), "yellow": (1, 1, -1)}
SHAPES = ("circle", "square")
BATCH = 32
USUAL_STEPS = 400


def draw(colour: str, shape: str) -> torch.Tensor:
    """On black, with values from -1 to 1."""
    y, x = torch.meshgrid(2 * [torch.linspace(-1, 1, model.SIDE)], indexing="ij")
    distance = torch.hypot(x, y) if shape == "circle" else torch.maximum(x.abs(), y.abs())
    return torch.where(distance < 0.7, torch.tensor(COLOURS[colour]).view(3, 1, 1), -1.0)


def train(steps: int) -> torch.nn.ModuleDict:
    torch.manual_seed(0)
    subjects = list(product(COLOURS, SHAPES))
    pictures = torch.stack([draw(colour, shape) for colour, shape in subjects])
    prompts = torch.stack([model.tokenize(f"{colour} {shape}") for colour, shape in subjects])
    modules = model.build()
    optimizer = torch.optim.Adam(modules.parameters(), lr=2e-3)
    for _ in range(steps):
        chosen = torch.randint(len(subjects), (BATCH,))
        clean = pictures[chosen]
        noise_level = torch.rand(BATCH) ** 0.25  # mostly high, where only the prompt says what to draw
        noisy = torch.lerp(clean, torch.randn_like(clean), noise_level.view(-1, 1, 1, 1))
        cache = modules["reader"](prompts)[chosen]
        loss = functional.mse_loss(modules["flow"](noisy, noise_level, cache), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return modules


if __name__ == "__main__":
    path, *more = sys.argv[1:]
    save_file(train(int(more[0]) if more else USUAL_STEPS).state_dict(), path)
