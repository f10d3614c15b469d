"""Wraps a model's modules for one split call, so that they take shares of tokens and gather them again."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from farm_worker.speed.sequence import exchange, scope
from farm_worker.speed.sequence.plan import Cuts, applies
from farm_worker.speed.sequence.scope import Scope, is_shared

Code = Callable[..., Any]


@contextmanager
def installed(cuts: Mapping[Module, Cuts], blocks: Mapping[str, Module]) -> Iterator[None]:
    """Wrap the plan's modules and the blocks. Unlike torch's own hooks, these stay outside compiled code."""
    with ExitStack() as wrappings:
        for module, around_module in cuts.items():
            attribute = "_compiled_call_impl" if module._compiled_call_impl else "forward"
            wrappings.enter_context(_wrapped(module, attribute, partial(_cutting, type(module), around_module)))
        for name, block in blocks.items():
            wrappings.enter_context(_wrapped(block, "_compiled_call_impl", partial(_naming, name)))
        yield


@contextmanager
def _wrapped(module: Module, attribute: str, wrap: Callable[[Code], Code]) -> Iterator[None]:
    """Wrap the code in one of a module's attributes, and afterwards leave the attribute as it was."""
    attributes = vars(module)
    before = {attribute: attributes[attribute]} if attribute in attributes else {}
    attributes[attribute] = wrap(getattr(module, attribute) or module._call_impl)
    try:
        yield
    finally:
        del attributes[attribute]
        attributes.update(before)


def _naming(name: str, code: Code) -> Code:
    """A block's code, which first tells the scope that this block is running."""

    def run(*args: Any, **kwargs: Any) -> Any:
        _current().block = name
        return code(*args, **kwargs)

    return run


def _cutting(kind: type[Module], cuts: Cuts, code: Code) -> Code:
    """A module's code, with its arguments and outputs split or gathered as the plan says."""

    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _split_arguments(kind, cuts, args, kwargs)
        return _cut_outputs(cuts, code(*args, **kwargs))

    return run


# A plan may name a layer inside a compiled block, as Helios's does. Its code then breaks around these two.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _split_arguments(kind: type[Module], cuts: Cuts, args: Any, kwargs: Any) -> tuple[Any, Any]:
    names = _parameter_names(kind.forward)
    by_position = [_split(cuts.inputs.get(name), name, value) for name, value in zip(names, args, strict=False)]
    by_name = {name: _split(cuts.inputs.get(name), name, value) for name, value in kwargs.items()}
    return (*by_position, *args[len(by_position) :]), by_name


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _cut_outputs(cuts: Cuts, output: Any) -> Any:
    if not (cuts.split_outputs or cuts.gathered_outputs):
        return output
    outputs = [output] if isinstance(output, Tensor) else list(output)
    for position, cut in cuts.split_outputs.items():
        outputs[position] = _split(cut, position, outputs[position])
    for position, cut in cuts.gathered_outputs.items():
        outputs[position] = _gathered(outputs[position], cut.gather_dim)
    return outputs[0] if isinstance(output, Tensor) else tuple(outputs)


def _split(cut: Any, name: str | int, value: Any) -> Any:
    if isinstance(cut, list | tuple) and isinstance(value, list | tuple):
        return [_split(own_cut, name, item) for own_cut, item in zip(cut, value, strict=True)]
    return _current().take_share(value, cut.split_dim) if applies(cut, name, value) else value


def _gathered(share: Tensor, axis: int) -> Tensor:
    call = _current()
    [lengths] = call.lengths_by_rank("gathering tokens", [share.shape[axis]])
    return exchange.gather_tokens(call.group, share, axis, lengths) if is_shared(lengths) else share


def _current() -> Scope:
    call = scope.current.get()
    assert call, "modules are wrapped only inside a split call"
    return call


@cache
def _parameter_names(forward: Code) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]
