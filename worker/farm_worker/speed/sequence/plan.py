"""Reads where a model's tokens are split and gathered: from its `_cp_plan`, or from a mended one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from diffusers.models._modeling_parallel import Conditional, ContextParallelInput, ContextParallelOutput
from torch import Tensor
from torch.nn import Module

from farm_worker.calls.call import Call
from farm_worker.speed.sequence.shares import can_share

_TOKENS = ContextParallelInput(split_dim=1, expected_dims=3)
_TIMESTEPS = ContextParallelInput(split_dim=1, expected_dims=2)
_ROTARY = dict.fromkeys((0, 1), ContextParallelInput(split_dim=-2, split_output=True))
_PROJECTION = ContextParallelOutput(gather_dim=1, expected_dims=3)
MENDED_PLANS: dict[str, dict[str, Any]] = {
    "LTXVideoTransformer3DModel": {
        "": {"hidden_states": _TOKENS, "timestep": _TIMESTEPS},
        "rope": _ROTARY,
        "proj_out": _PROJECTION,
    },
    "LTX2VideoTransformer3DModel": {
        "": {"hidden_states": _TOKENS, "timestep": _TIMESTEPS, "video_keyframes_mask": _TOKENS},
        "rope": _ROTARY,
        "cross_attn_rope": _ROTARY,
        "proj_out": _PROJECTION,
    },
}
"""Diffusers' plans for these leave per-token timesteps whole, and LTX-2's some of its rotary embeddings.

They also split the prompt, which would cost cross-attention an exchange.
"""


@dataclass
class Cuts:
    """What is done around one module."""

    inputs: dict[str, Any] = field(default_factory=dict)
    """How arguments are split, by name."""
    split_outputs: dict[int, ContextParallelInput] = field(default_factory=dict)
    gathered_outputs: dict[int, ContextParallelOutput] = field(default_factory=dict)


def cuts_of(denoiser: Module) -> dict[Module, Cuts]:
    """What is done around each module that the plan names. Empty if the model can't be split."""
    cuts: dict[Module, Cuts] = {}
    for path, entry in _plan_of(denoiser).items():
        for module in _modules_at(denoiser, path.split(".") if path else []):
            _add(cuts.setdefault(module, Cuts()), entry.value if isinstance(entry, Conditional) else entry)
    return cuts


def has_enough_tokens(cuts: Mapping[Module, Cuts], call: Call, ranks: int) -> bool:
    """Judge by the arguments that a plan names, such as a short prompt. Blocks use the model's names for them."""
    arguments = dict(zip(call.denoiser.parameter_names, call.args, strict=False)) | call.kwargs
    for around_module in cuts.values():
        for name, cut in around_module.inputs.items():
            value: Any = arguments.get(name)
            if applies(cut, name, value) and not can_share(value.shape[cut.split_dim], ranks):
                return False
    return True


def applies(cut: Any, name: str | int, value: Any) -> bool:
    """Whether a value is to be split. An argument may have tokens only in some calls, as a timestep does."""
    if not (isinstance(value, Tensor) and isinstance(cut, ContextParallelInput)):
        return False
    if cut.expected_dims not in (None, value.ndim):
        return False
    return name != "timestep" or value.shape[cut.split_dim] > 1


def _plan_of(denoiser: Module) -> Mapping[str, Any]:
    # Helios would amplify its history by tokens' positions, which a share doesn't know.
    if getattr(denoiser, "config", {}).get("is_amplify_history"):
        return {}
    return MENDED_PLANS.get(type(denoiser).__name__) or getattr(denoiser, "_cp_plan", None) or {}


def _modules_at(module: Module, path: list[str]) -> list[Module]:
    """A plan may name modules that this model lacks. If one of them mattered, the check finds out."""
    if not path:
        return [module]
    name, *rest = path
    children = [child for own_name, child in module._modules.items() if child is not None and name in ("*", own_name)]
    return [found for child in children for found in _modules_at(child, rest)]


def _add(cuts: Cuts, entry: Any) -> None:
    if not isinstance(entry, dict):
        outputs = [entry] if isinstance(entry, ContextParallelOutput) else entry
        cuts.gathered_outputs |= {position: cut for position, cut in enumerate(outputs) if cut}
        return
    for key, cut in entry.items():
        if isinstance(key, int):
            cuts.split_outputs[key] = cut
        else:
            cuts.inputs[key] = cut
