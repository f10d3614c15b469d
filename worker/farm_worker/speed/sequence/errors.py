"""The errors of a split call. Neither is a `RuntimeError`, so no other speed-up is blamed for them."""

from farm.spec.errors import FarmError


class SplitFailed(FarmError):
    """A rank died, hung or raised. The group is closed, and the call can still be run unsplit."""

    code = "split_failed"

    def __init__(self, cause: str, own_error: Exception | None = None) -> None:
        super().__init__(f"A call couldn't be split between GPUs. {cause} Run it on one.")
        self.cause = cause
        self.own_error = own_error
        """What the model raised on this rank, unless it only ran out of memory."""


class Unsplittable(FarmError):
    """The model did something in a call that can't be done on a share of its tokens."""

    code = "unsplittable"
