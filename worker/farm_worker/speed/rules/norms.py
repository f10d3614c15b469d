"""The rules for layer norms and group norms."""

from typing import Any

from torch.fx import Node

from farm_worker.speed import formulas
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.rules.nodes import arguments, example, traced

DEFAULT_EPS = 1e-5


def layer_norm(node: Node, recipe: Recipe) -> Any:
    inputs, shape, weight, bias, eps = arguments(node, "input", "normalized_shape", "weight", "bias", "eps")
    axes = len(example(shape) if isinstance(shape, Node) else shape)
    if axes != 1:
        return None
    normal = formulas.layer_norm(*map(traced, (inputs, weight, bias, _or_default(eps))))
    # As from torch's own, each token's channels must come out together: cuBLAS is slow on any other layout.
    return normal if example(inputs).stride(-1) == 1 else normal.contiguous()


def group_norm(node: Node, recipe: Recipe) -> Any:
    inputs, groups, weight, bias, eps = arguments(node, "input", "num_groups", "weight", "bias", "eps")
    if example(inputs).ndim != 4 or weight is None or bias is None:
        return None
    channels = int(example(inputs).shape[1])
    return formulas.group_norm(*map(traced, (inputs, groups, channels, weight, bias, _or_default(eps))))


def _or_default(eps: Any) -> Any:
    return DEFAULT_EPS if eps is None else eps
