"""Runs a model with the rewrites, but with no compiler behind them."""

import torch

from farm_worker.speed.rewrites import rewrite


def rewritten(model, recipe, *args, **kwargs):
    """Its first output, and the code that makes it after the rewrites."""
    code = []

    def backend(module, inputs):
        rewrite(module, recipe)
        code.append(_live_code(module))
        return module

    with torch.no_grad():
        output = torch.compile(model, backend=backend, fullgraph=True)(*args, **kwargs)[0]
    return output, "".join(code)


def _live_code(module):
    """The code without what was replaced, nor any replacement that went unused."""
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    graph.eliminate_dead_code()
    return graph.python_code("self").src
