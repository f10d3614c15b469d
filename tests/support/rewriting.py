"""Runs a model with the rewrites, but with no compiler behind them."""

import torch

from farm_worker.speed.rewrites import rewrite


def rewritten(model, recipe, *args, dynamic=None, **kwargs):
    """Its first output, and the code that the rewrites left."""
    code = []

    def backend(module, inputs):
        rewrite(module, recipe)
        code.append(module.code)
        return module

    with torch.no_grad():
        output = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)(*args, **kwargs)[0]
    return output, "".join(code)
