"""The compiler backend: it rewrites a traced graph, then hands it to Inductor."""

from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor.choices import InductorChoices
from torch._inductor.codecache import CacheBase, torch_key
from torch._inductor.codegen.triton import FixedTritonConfig, TritonKernel
from torch._inductor.compile_fx import compile_fx
from torch._inductor.lowering import register_lowering
from torch._inductor.virtualized import V
from torch.fx import GraphModule

from farm_worker.speed.recipe import Recipe
from farm_worker.speed.rewrites import rewrite

ROW_IN_REGISTERS = 16384
MIDDLE_ROWS = range(1025, 2049)
MIDDLE_ROW_LAUNCH = {"XBLOCK": 2, "num_warps": 4}
"""Inductor would give each such row eight warps, which run half as many instructions again. Those limit its speed."""
INDUCTOR = {"deterministic": True}
"""Kernels that are chosen by timing them round differently from one worker to the next, on the same GPU."""


def find_cache_keys() -> None:
    """Hash torch's and Triton's own files for Inductor's cache.

    That can go on while a model loads.
    """
    torch_key()
    CacheBase.get_system()


def _store(values: Any) -> Any:
    values.realize()
    return values


register_lowering(torch.ops.farm.stored.default)(_store)


class WholeRows(InductorChoices):
    """Keeps a norm's row in registers.

    Inductor would read one of over 1,024 channels once for each pass.
    """

    @staticmethod
    def should_use_persistent_reduction(features: Any, cooperative_reduction: bool) -> bool:
        fits = V.graph.sizevars.statically_known_leq(features.reduction_numel, ROW_IN_REGISTERS)
        if fits and _is_along_rows(features):
            return True
        return InductorChoices.should_use_persistent_reduction(features, cooperative_reduction)

    def triton_kernel_kwargs(
        self, kernel_cls: Any, features: Any, groups: list[Any], kernel_kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        axes = set(groups[0])
        is_plain = kernel_cls is TritonKernel and axes == {"x", "r0_"} and not kernel_kwargs.get("mix_order_reduction")
        if is_plain and _has_middle_rows(features):
            return kernel_kwargs | {"fixed_config": FixedTritonConfig(MIDDLE_ROW_LAUNCH)}
        return kernel_kwargs


def _has_middle_rows(features: Any) -> bool:
    length = features.reduction_numel
    return bool(length.is_Integer) and int(length) in MIDDLE_ROWS and _is_along_rows(features)


def _is_along_rows(features: Any) -> bool:
    return bool(features.get_reduction_hint().name == "INNER")


@dataclass(frozen=True)
class Backend:
    """Torch keeps compiled code for as long as an equal backend asks for it, so a reloaded model compiles nothing."""

    recipe: Recipe

    def __call__(self, module: GraphModule, inputs: list[Any]) -> Any:
        rewrite(module, self.recipe)
        with V.set_choices_handler(WholeRows()):
            return compile_fx(module, inputs, config_patches=INDUCTOR)
