"""Regional compilation: each kind of block is compiled once, for any size, and every copy of it reuses that."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch._dynamo
from torch.nn import GroupNorm, Module

from farm_worker.speed import streaming
from farm_worker.speed.recipe import Recipe

COMMON_BLOCKS = re.compile(r"ResnetBlock2D|Upsample2D|GroupNorm|\w*(RMS_norm|DiTBlock)")
"""Worth compiling in any model, beside the blocks that it declares."""
RECOMPILE_LIMIT = 256
SPEED_ERRORS = (RuntimeError, torch._dynamo.exc.FailOnRecompileLimitHit)
"""What a quicker path may raise, in compiling or in running, where the stock one would not."""


def configure_compiler(on_compiling: Callable[[bool], None]) -> None:
    config = torch._dynamo.config
    config.recompile_limit = RECOMPILE_LIMIT
    config.accumulated_recompile_limit = RECOMPILE_LIMIT
    config.fail_on_recompile_limit_hit = True  # otherwise torch goes eager there, with only a line in the log
    config.specialize_float = True
    torch.fx.experimental._config.use_duck_shape = False  # sides that happen to be equal needn't stay so
    torch._dynamo.callback_handler.register_start_callback(lambda _: on_compiling(True))
    torch._dynamo.callback_handler.register_end_callback(lambda _: on_compiling(False))


@contextmanager
def before_each_compile(callback: Callable[[], None]) -> Iterator[None]:
    """Call back before a graph is traced. A `BaseException` from there passes through torch, and spoils nothing."""
    handler = torch._dynamo.callback_handler
    registered = handler.register_start_callback(lambda _: callback())
    try:
        yield
    finally:
        handler.remove_start_callback(registered)


def blocks_of(model: Module) -> dict[str, Module]:
    """The modules to compile, by name: those of the classes that the model declares, and the common ones."""
    declared = getattr(model, "_repeated_blocks", None)
    if not declared:
        unsplit = getattr(model, "_no_split_modules", None) or []
        declared = [name for name in unsplit if "Block" in name]
    return dict(_outermost(model, declared, prefix=""))


def _outermost(module: Module, declared: list[str], prefix: str) -> Iterator[tuple[str, Module]]:
    for name, child in module.named_children():
        kind = type(child).__name__
        # A UNet's wrapper around one block changes the layout twice, which costs nothing if it is
        # compiled too.
        shallow = kind == "Transformer2DModel" and len(child.get_submodule("transformer_blocks")._modules) == 1
        if kind in declared or shallow or COMMON_BLOCKS.fullmatch(kind):
            yield prefix + name, child
        else:
            yield from _outermost(child, declared, prefix=f"{prefix}{name}.")


class Regions:
    """The blocks of one module."""

    def __init__(self, blocks: Mapping[str, Module]) -> None:
        self.blocks = blocks
        self._compiled: dict[tuple[str, Recipe], Any] = {}

    def use(self, recipe: Recipe) -> None:
        """Switch the blocks to a recipe's code.

        Compiling itself waits for the first call, which brings the shapes.
        """
        for name, block in self.blocks.items():
            own_recipe = recipe.for_block(name).for_compiler
            code = self._code_of(name, own_recipe)
            block._compiled_call_impl = streaming.around(block, code, fp8=own_recipe.fp8_linear)

    def _code_of(self, name: str, recipe: Recipe) -> Any:
        if not recipe.compiled:
            return None
        if (name, recipe) not in self._compiled:
            self._compiled[name, recipe] = _compile(self.blocks[name], recipe)
        return self._compiled[name, recipe]


def compile_by(recipe: Recipe, code: Callable[..., Any]) -> Callable[..., Any]:
    """Compile code for any size, with the recipe's rewrites."""
    # Inductor takes a second to import, which a worker that never compiles is spared.
    from farm_worker.speed.backend import Backend

    return torch.compile(code, backend=Backend(recipe), dynamic=True)


def _compile(block: Module, recipe: Recipe) -> Any:
    # Torch doesn't look into its own layers unless it is handed their `forward`.
    stock = block.forward if isinstance(block, GroupNorm) else block._call_impl
    compiled = compile_by(recipe, stock)
    return partial(_by_position, compiled) if getattr(block, "channel_first", False) else compiled


def _by_position(norm: Callable[[torch.Tensor], torch.Tensor], pictures: torch.Tensor) -> torch.Tensor:
    """Run a norm over channels on a list of positions, so that one graph serves every length and layout."""
    channels_last = pictures.movedim(1, -1)
    single_position = [1] * (pictures.ndim - 2)
    positions = channels_last.contiguous().view(-1, channels_last.shape[-1], *single_position)
    return norm(positions.detach()).reshape(channels_last.shape).movedim(-1, 1)
