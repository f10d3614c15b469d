"""Regional compilation: each kind of block is compiled once, for any size, and every copy of it reuses that."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch._dynamo
from torch.nn import GroupNorm, Module

from farm_worker.speed.rewrites import Kernels

COMMON_BLOCKS = re.compile(r"ResnetBlock2D|GroupNorm|\w*(RMS_norm|DiTBlock)")
"""Worth compiling in any model, beside the blocks that it declares."""
RECOMPILE_LIMIT = 256
SPEED_ERRORS = (RuntimeError, torch._dynamo.exc.FailOnRecompileLimitHit)
"""What a quicker path may raise, in compiling or in running, where the stock one would not."""


def configure_compiler(on_compiling: Callable[[bool], None]) -> None:
    config = torch._dynamo.config
    config.recompile_limit = config.accumulated_recompile_limit = RECOMPILE_LIMIT
    config.fail_on_recompile_limit_hit = True  # otherwise torch goes eager there, with only a line in the log
    config.specialize_float = True
    torch.fx.experimental._config.use_duck_shape = False  # sides that happen to be equal needn't stay so
    torch._dynamo.callback_handler.register_start_callback(lambda _: on_compiling(True))
    torch._dynamo.callback_handler.register_end_callback(lambda _: on_compiling(False))


def blocks_of(model: Module) -> Iterator[Module]:
    unsplit = getattr(model, "_no_split_modules", None) or []
    return _outermost(model, getattr(model, "_repeated_blocks", None) or [name for name in unsplit if "Block" in name])


def _outermost(module: Module, declared: list[str]) -> Iterator[Module]:
    """A UNet's wrapper around a single block changes the layout twice, which costs nothing if it is compiled too."""
    for child in module.children():
        kind = type(child).__name__
        shallow = kind == "Transformer2DModel" and len(child.get_submodule("transformer_blocks")._modules) == 1
        if kind in declared or shallow or COMMON_BLOCKS.fullmatch(kind):
            yield child
        else:
            yield from _outermost(child, declared)


class Regions:
    def __init__(self, blocks: Iterable[Module]) -> None:
        self.blocks = list(blocks)
        self._compiled: dict[Kernels, list[Any]] = {}

    def use(self, kernels: Kernels | None) -> None:
        """None is the stock model. Compiling itself waits for the first call, which brings the shapes."""
        if kernels and kernels not in self._compiled:
            self._compiled[kernels] = [_compile(block, kernels) for block in self.blocks]
        for number, block in enumerate(self.blocks):
            block._compiled_call_impl = self._compiled[kernels][number] if kernels else None


def _compile(block: Module, kernels: Kernels) -> Any:
    from farm_worker.speed.backend import Backend  # Inductor takes a second to import, which a CPU worker is spared

    # Torch doesn't look into its own layers unless it is handed their `forward`.
    stock = block.forward if isinstance(block, GroupNorm) else block._call_impl
    compiled = torch.compile(stock, backend=Backend(kernels), dynamic=True)
    return partial(_by_position, compiled) if getattr(block, "channel_first", False) else compiled


def _by_position(norm: Callable[[torch.Tensor], torch.Tensor], pictures: torch.Tensor) -> torch.Tensor:
    """A norm over channels is given a list of positions, so that each length and layout needs no graph of its own."""
    last = pictures.movedim(1, -1)
    positions = last.contiguous().view(-1, last.shape[-1], *[1] * (pictures.ndim - 2))
    return norm(positions.detach()).reshape(last.shape).movedim(-1, 1)
