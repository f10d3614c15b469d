"""Decides whose fault an error is. Every boundary of the worker asks here, in the supervisor and in the engine.

Ending                            Whose fault       What follows
failed                            The job's         It fails at once.
errored, crashed, out_of_memory   Likely the job's  It gets a few more tries. The worker checks itself by a
                                                    render of its own (health/self_test.py).
unfit                             The worker's      The job goes back to the queue. The worker takes no more
postponed                         A service's       until its disk and the bucket work (health/machine.py).

farm/server/jobs/retry_policy.py says how many tries each ending leaves a job.
"""

import errno
import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from farm.spec.errors import FarmError, LeaseLost, RenderFailed, SetupError, Unavailable
from farm.spec.job import Failure
from farm_worker.protocol import Ending

UNFIT = "worker_unfit"
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
MACHINE_FAULTS = (*DISK_FULL, errno.EFBIG, errno.EROFS, errno.EIO, errno.EACCES, errno.EMFILE, errno.ENFILE)
JOBS_SHARE_OF_DISK = 0.5
"""A job whose own files take more of the scratch disk than this is what filled it."""


class Rewound(FarmError):
    """Stored work was dropped too late for this attempt to render it. The next one does, at no cost to the job."""

    code = "rewound"


class DamagedPiece(RenderFailed):
    """A window's files don't hold what the plan says. Rendering that window again mends it."""

    def __init__(self, window: int, cause: str) -> None:
        super().__init__(f"Window {window} of the render {cause}. Retry the job.")
        self.window = window


@dataclass(frozen=True)
class Judgement:
    """How an attempt ends, and what its job's record says of that."""

    how: Ending
    cause: Failure | None


def judge(error: BaseException, workspace: Path, *, checking_request: bool = False) -> Judgement:
    """How an attempt ends, given the error that stopped it. Ask while the attempt's files are still in `workspace`.

    A pipeline checks its arguments before its first denoiser call. An error that it raises while `checking_request`
    is a refusal of the request.
    """
    if isinstance(error, FarmError):
        return _judge_own_error(error)
    if is_out_of_memory(error):
        return Judgement("out_of_memory", Failure(code="out_of_memory", message="The job ran out of memory."))
    if isinstance(error, OSError) and _outgrew_the_disk(error, workspace):
        message = "Its files don't fit the worker's scratch disk. Ask for less, or give workers a larger TMPDIR."
        return Judgement("failed", Failure(code="too_large", message=message))
    if isinstance(error, OSError) and error.errno in MACHINE_FAULTS:
        return Judgement("unfit", Failure(code=UNFIT, message=f"The worker's scratch disk failed: {error.strerror}."))
    if checking_request and isinstance(error, ValueError | TypeError | AssertionError):
        return Judgement(
            "failed", Failure(code="invalid_request", message=f"The pipeline refused it. {describe(error)}")
        )
    return Judgement("errored", Failure(code="render_failed", message=describe(error)))


def _judge_own_error(error: FarmError) -> Judgement:
    cause = Failure(code=error.code, message=error.message)
    if isinstance(error, LeaseLost):
        return Judgement("stopped", None)
    if isinstance(error, Unavailable):
        return Judgement("postponed", cause)
    if isinstance(error, SetupError):
        return Judgement("unfit", Failure(code=UNFIT, message=error.message))
    if isinstance(error, Rewound):
        return Judgement("stopped", cause)
    if isinstance(error, DamagedPiece) or error.code == "unreachable":  # an input's URL may answer next time
        return Judgement("errored", cause)
    return Judgement("failed", cause)


def _outgrew_the_disk(error: OSError, workspace: Path) -> bool:
    if error.errno not in DISK_FULL or not workspace.is_dir():
        return False
    used = 0
    for path in workspace.iterdir():
        with suppress(FileNotFoundError):  # it has just been uploaded
            used += path.stat().st_size
    return used > JOBS_SHARE_OF_DISK * shutil.disk_usage(workspace).total


def is_lasting(load_error: BaseException) -> bool:
    """Whether a model that failed to load is itself wrong, so that its jobs would wait in vain.

    A service that is away, a full disk, scarce memory, and files that are missing or half copied may all mend.
    """
    if isinstance(load_error, FarmError):
        can_be_uploaded_again = load_error.code == "weights_missing"
        return not (isinstance(load_error, Unavailable | SetupError) or can_be_uploaded_again)
    half_copied = isinstance(load_error, json.JSONDecodeError) or type(load_error).__name__ == "SafetensorError"
    return not (isinstance(load_error, OSError) or half_copied or is_out_of_memory(load_error))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that host or device memory ran out.

    Torch's errors are known by name, since the supervisor doesn't load it. Its CPU allocator's have no class.
    """
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and "can't allocate memory" in str(error)


def describe(error: BaseException) -> str:
    """An error as one short line that Postgres can store in a job's record."""
    text = error.message if isinstance(error, FarmError) else f"{type(error).__name__}: {error}"
    return " ".join(text.replace("\x00", "").split())[:600].encode(errors="replace").decode()
