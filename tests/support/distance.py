"""How far a result is from the one that was wanted."""


def distance(found, wanted):
    """The length of the difference between two tensors, as a share of the wanted one's length."""
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())
