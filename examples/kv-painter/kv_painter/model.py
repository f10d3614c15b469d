"""The two networks. They are plain PyTorch, and know nothing of the farm."""

import torch
from torch import Tensor, nn
from torch.nn import functional

SIDE = 32
PATCH = 8
PATCHES = (SIDE // PATCH) ** 2
PATCH_VALUES = 3 * PATCH**2
PROMPT_BYTES = 24
LAYERS = 2
HEADS = 4
WIDTH = 96
CACHE_SHAPE = (LAYERS, 2, HEADS, PROMPT_BYTES, WIDTH // HEADS)
"""Of one prompt: for each layer, its keys and its values."""


def tokenize(prompt: str) -> Tensor:
    """Its bytes, padded to one length, since only calls whose shapes agree can be stacked."""
    return torch.tensor(list(prompt.encode().ljust(PROMPT_BYTES)))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, tokens: Tensor, cache: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the new tokens, and their keys and values. With no cache to attend to, it is causal."""
        heads = self.qkv(self.norm(tokens)).unflatten(-1, (3, HEADS, -1)).permute(0, 2, 3, 1, 4)
        own = heads[:, 1:]
        keys, values = (own if cache is None else torch.cat([cache, own], dim=3)).unbind(1)
        mixed = functional.scaled_dot_product_attention(heads[:, 0], keys, values, is_causal=cache is None)
        tokens = tokens + self.out(mixed.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens), own


class Reader(nn.Module):
    """The language model. It gives each prompt's cache."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(PROMPT_BYTES, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))

    def forward(self, prompts: Tensor) -> Tensor:
        tokens = self.embedding(prompts) + self.positions
        caches = []
        for block in self.blocks:
            tokens, cache = block(tokens)
            caches.append(cache)
        return torch.stack(caches, dim=1)


class Flow(nn.Module):
    """The denoiser. It predicts the clean picture. Each argument has a row for each picture."""

    _repeated_blocks = ("Block",)
    """The classes that the farm compiles."""

    def __init__(self) -> None:
        super().__init__()
        self.patch_in = nn.Linear(PATCH_VALUES, WIDTH)
        self.time_in = nn.Linear(1, WIDTH)
        self.positions = nn.Parameter(torch.randn(PATCHES, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.patch_out = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, PATCH_VALUES))

    def forward(self, pictures: Tensor, timestep: Tensor, cache: Tensor) -> Tensor:
        patches = functional.pixel_unshuffle(pictures, PATCH).flatten(2).transpose(1, 2)
        tokens = self.patch_in(patches) + self.positions + self.time_in(timestep[:, None, None])
        for layer, block in enumerate(self.blocks):
            tokens, _ = block(tokens, cache[:, layer])
        grid = self.patch_out(tokens).transpose(1, 2).unflatten(2, (SIDE // PATCH, -1))
        return functional.pixel_shuffle(grid, PATCH)


def build() -> nn.ModuleDict:
    return nn.ModuleDict({"reader": Reader(), "flow": Flow()})
