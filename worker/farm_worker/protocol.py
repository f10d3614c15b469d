"""The messages between the supervisor and its engine.

Anything large goes through the attempt's `Workspace`.
"""

import hashlib
import json
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from farm.spec.card import Card
from farm.spec.job import Failure, Metrics, Progress
from farm.spec.memory_mode import MemoryMode
from farm.spec.model_config import ModelConfig
from farm.spec.request import JobRequest
from farm.spec.verdicts import Verdict
from farm_worker.sharing import Sharing
from farm_worker.workspace import Workspace

# From the supervisor to the engine.


@dataclass(frozen=True)
class Configure:
    """The engine's first message, which it answers with `Hello`."""

    device: Literal["auto", "cpu", "cuda"]
    gpu: int
    compile: Literal["auto", "on", "off"]
    max_batch: int
    journal_seconds: float
    socket: Path | None = None
    """Where the engine listens for helpers, in a folder that only this user may enter. With None it takes none."""
    split_seconds: float = 0.1
    """A shorter call isn't shared between GPUs. With 0 any call is, even where that measures slower."""


@dataclass(frozen=True)
class LoraFile:
    path: Path
    sha256: str
    name: str
    scale: float
    expert: Literal["high", "low"] | None = None
    pinned: bool = False


@dataclass(frozen=True)
class Snapshot:
    """A model's files, all of them on this machine."""

    parts: Path
    """The folder with the index and the components' configs."""
    index: dict[str, Any]
    revision: str
    size: int
    file: Path | None = None
    """For a model that is a single file."""
    low_noise_file: Path | None = None
    """Its second expert's, where `file` is the first's."""
    loras: tuple[LoraFile, ...] = ()
    """Those that its options make part of it."""


@dataclass(frozen=True)
class Load:
    """Put a model on the device, and answer `Loaded` or `LoadFailed`.

    The others stay while they fit; the least recently used are parked in host memory, and dropped when that is
    short, unless they have jobs. Another version of a model replaces it, so its jobs must have left.
    """

    config: ModelConfig
    snapshot: Snapshot
    verdicts: tuple[Verdict, ...] = ()
    """Those that the farm has stored for this model, from any worker and any kind of GPU."""


@dataclass(frozen=True)
class Unload:
    """Its jobs must have left."""

    model: str


@dataclass(frozen=True)
class Sleep:
    """Park every model and free the GPU. The next `Load` or `Start` of a model brings it back."""


@dataclass(frozen=True)
class Profile:
    """Start the torch profiler; or, given a path, stop it, write a gzipped trace there and answer `Profiled`."""

    path: Path | None = None


@dataclass(frozen=True)
class Start:
    """`attempt_id` names the attempt in every later message. The request's model must be held, parked or not.

    Jobs of the highest `precedence` take every turn, and the rest wait where they are. Among equals, those of the
    oldest one's model and LoRAs go first.
    """

    attempt_id: str
    request: JobRequest
    memory_mode: MemoryMode
    workspace: Workspace
    part: range
    """The numbers of the attempt's windows."""
    precedence: int = 0
    loras: tuple[LoraFile, ...] = ()
    finished: frozenset[int] = frozenset()
    """Those of the part's windows that are stored already. The workspace has each carry that the others go on from."""
    max_helpers: int | None = None
    """How many other GPUs may work on it at once. With None, as many as it can use."""


@dataclass(frozen=True)
class Stop:
    attempt_id: str


@dataclass(frozen=True)
class Promote:
    """Give a job that is in the engine another `precedence`."""

    attempt_id: str
    precedence: int


@dataclass(frozen=True)
class SelfTest:
    """Render something small of the engine's own with a model that it holds, and answer `SelfTested`."""

    model: str


@dataclass(frozen=True)
class LimitHelpers:
    """Give a job that is in the engine another `max_helpers`. Those over it are sent away."""

    attempt_id: str
    max_helpers: int | None


@dataclass(frozen=True)
class Help:
    """Compute calls for a job in another engine of this host, until `HelpEnded`. The model must be held."""

    socket: Path
    """The other engine's."""
    attempt_id: str
    model: str
    worker: str = ""
    """This worker's id, by which the job's metrics name it."""


@dataclass(frozen=True)
class StopHelping:
    """Leave after the call in flight. `Start`, `Load`, `Unload`, `Sleep` and another `Help` do that too."""


Command = Load | Unload | Sleep | Profile | Start | Stop | Promote | SelfTest | LimitHelpers | Help | StopHelping


# From the engine to the supervisor.


@dataclass(frozen=True)
class Hello:
    device: str
    gpu_memory_mb: int
    notes: tuple[str, ...] = ()
    """What this machine lacks, for the operator."""


@dataclass(frozen=True)
class Loaded:
    config: ModelConfig
    card: Card
    seconds: float = 0
    memory_mb: int = 0

    @property
    def model_fingerprint(self) -> str:
        """The weights, and every setting that shapes a render.

        Work stored under another fingerprint is useless.
        """
        options = self.config.options.model_dump(exclude={"about", "download_gb", "compile"}, exclude_defaults=True)
        shape = self.card.model_dump(include={"motion", "size_multiple"})
        settings = hashlib.sha256(json.dumps([options, shape], sort_keys=True).encode()).hexdigest()
        return f"{self.card.revision}-{settings[:16]}"


@dataclass(frozen=True)
class LoadFailed:
    config: ModelConfig
    cause: str
    lasting: bool = False
    """Waiting can't mend it: the model itself is wrong."""


@dataclass(frozen=True)
class SelfTested:
    model: str
    fault: str | None
    """What went wrong, if anything did."""


@dataclass(frozen=True)
class Verified:
    """The engine compared a recipe with the stock path. The supervisor stores the verdict for the fleet."""

    model: str
    verdict: Verdict


@dataclass(frozen=True)
class Holding:
    """Sent before `Loaded`, in answer to `Unload` and `Sleep`, and whenever else a model moves."""

    models: dict[str, Literal["device", "host"]]
    memory_mb: int
    """In use on the device."""


@dataclass(frozen=True)
class Downloading:
    model: str
    done_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class Profiled:
    path: Path


@dataclass(frozen=True)
class Note:
    """A fallback was taken, and the operator should know."""

    text: str


@dataclass(frozen=True)
class Pulse:
    """The engine hasn't hung."""

    compiling: bool = False
    """It is compiling or loading, so its next message may be long in coming."""


@dataclass(frozen=True)
class Stepped:
    """A job's progress."""

    attempt_id: str
    progress: Progress
    metrics: Metrics
    batch_size: int
    """How many jobs of this shape are worth running at once; 0 until a call has been timed."""
    sharing: Sharing


@dataclass(frozen=True)
class HelpWanted:
    """How many helpers a job can use. It is sent when a count changes, and holds until the job has `Left`."""

    attempt_id: str
    wanted: int
    """In all, counting those that have joined. With 0, none should come."""
    joined: int
    call_seconds: float
    """What one of its calls takes on one GPU; 0 until one has been timed."""


@dataclass(frozen=True)
class HelpEnded:
    """The one answer to each `Help`. The engine is idle again, and keeps nothing of the job."""

    attempt_id: str
    cause: str
    lasting: bool = False
    """Helping that attempt again would be in vain: the models differ, say, or it measured no faster."""


@dataclass(frozen=True)
class Journalled:
    """A chunk of a job's journal is in its workspace."""

    attempt_id: str
    window: int
    first_call: int
    calls: int


@dataclass(frozen=True)
class Rendered:
    """A window's files are in the job's workspace."""

    attempt_id: str
    window: int


@dataclass(frozen=True)
class Previewed:
    attempt_id: str
    number: int


@dataclass(frozen=True)
class Left:
    """The job is off the GPU. Its last files and `Ended` follow."""

    attempt_id: str


Ending = Literal[
    "rendered",
    "stopped",
    "failed",
    "errored",
    "out_of_memory",
    "unfit",
    "postponed",
    "crashed",
]


@dataclass(frozen=True)
class Ended:
    attempt_id: str
    how: Ending
    cause: Failure | None = None
    shared: bool = False
    """Other jobs were in the engine, so a crash or a lack of memory may have been their doing."""


JobReport = Stepped | Journalled | Rendered | Previewed | Ended
ModelReport = Loaded | LoadFailed | SelfTested | Verified | Holding | Downloading
HelpReport = HelpWanted | HelpEnded
Report = Hello | Profiled | Note | Pulse | Left | ModelReport | JobReport | HelpReport


class Sender:
    """One end of the pipe, for many threads.

    If the other process has died, its reader learns that.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()

    def __call__(self, message: Configure | Command | Report) -> None:
        with self._lock:
            try:
                self._connection.send(message)
            except OSError:
                return
