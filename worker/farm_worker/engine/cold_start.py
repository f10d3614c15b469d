"""Which of a model's first jobs are rendered uncompiled, since compiling takes far longer than they do."""

from farm.spec.request import JobRequest
from farm_worker.protocol import Start
from farm_worker.speed.recipe import Recipe

EAGER_JOBS = 8
"""A worker that gets more than this with no time to compile between them has a queue, which compiling pays for."""


class ColdStart:
    """A job keeps one recipe from its first call to its last, so it never mixes two kinds of rounding."""

    def __init__(self, eager_jobs: int) -> None:
        self._jobs_left = eager_jobs
        self.to_rehearse: JobRequest | None = None
        """The latest request that ran uncompiled. Rendering it again compiles what such jobs need."""

    def recipe_for(self, start: Start, usual: Recipe) -> Recipe:
        """The usual recipe, or that without the speed-ups that must be compiled or verified first."""
        if not (self._jobs_left and usual.compiled and _is_casual(start)):
            self.end()
            return usual
        self._jobs_left -= 1
        self.to_rehearse = start.request
        return usual.without("compiled", "cuda_graphs", "half_vae", "merged_loras")

    def end(self) -> None:
        self._jobs_left = 0
        self.to_rehearse = None


def _is_casual(start: Start) -> bool:
    """Whether nothing relies on the job's rounding.

    A job that resumes must go on as it began. Whoever asks for another quality may be comparing the two.
    """
    resumes = bool(start.finished or start.workspace.replays())
    return start.request.quality == "lossless" and not resumes
