"""The models of the fleet's GPU benchmarks."""

from bench import models


def save(name, folder, toy):
    """To be called in a process of its own, which leaves nothing on the GPU."""
    if name == "wan-1.3b-light":  # so that a dozen spare workers fit on one card
        models.UMT5_XXL.update(vocab_size=64, num_layers=1)
    models.save(name.removeprefix("wan-").removesuffix("-light"), folder, toy)
    return str(folder)
