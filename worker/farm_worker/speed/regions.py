"""Regional compilation: each kind of block is compiled once, for any size, and every copy of it reuses that."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch._dynamo
from torch.nn import GroupNorm, Module

from farm_worker.speed.backend import Backend

COMMON_BLOCKS = re.compile(r"ResnetBlock2D|GroupNorm|\w*RMS_norm")
"""Worth compiling in any model, beside the blocks that it declares."""
RECOMPILE_LIMIT = 256
COMPILER_ERRORS = (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit)


def configure_compiler(on_compiling: Callable[[bool], None]) -> None:
    config = torch._dynamo.config
    config.recompile_limit = config.accumulated_recompile_limit = RECOMPILE_LIMIT
    config.fail_on_recompile_limit_hit = True  # otherwise torch goes eager there, with only a line in the log
    config.specialize_float = True
    torch.fx.experimental._config.use_duck_shape = False  # sides that happen to be equal needn't stay so
    torch._dynamo.callback_handler.register_start_callback(lambda _: on_compiling(True))
    torch._dynamo.callback_handler.register_end_callback(lambda _: on_compiling(False))


def blocks_of(module: Module, declared: Iterable[str] = ()) -> Iterator[Module]:
    for child in module.children():
        kind = type(child).__name__
        shallow = kind == "Transformer2DModel" and len(child.get_submodule("transformer_blocks")._modules) == 1
        if kind in declared or shallow or COMMON_BLOCKS.fullmatch(kind):
            yield child
        else:
            yield from blocks_of(child, declared)


class Regions:
    def __init__(self, blocks: Iterable[Module]) -> None:
        self.blocks = list(blocks)
        self._compiled: dict[Backend, list[Any]] = {}

    def use(self, backend: Backend | None) -> None:
        """None is the stock model. Compiling itself waits for the first call, which brings the shapes."""
        if backend and backend not in self._compiled:
            self._compiled[backend] = [
                # Torch doesn't look into its own layers unless it is handed their `forward`.
                torch.compile(b.forward if isinstance(b, GroupNorm) else b._call_impl, backend=backend, dynamic=True)
                for b in self.blocks
            ]
        for number, block in enumerate(self.blocks):
            block._compiled_call_impl = self._compiled[backend][number] if backend else None


def declared_blocks(model: Module) -> list[str]:
    unsplit = getattr(model, "_no_split_modules", None) or []
    return getattr(model, "_repeated_blocks", None) or [name for name in unsplit if "Block" in name]
