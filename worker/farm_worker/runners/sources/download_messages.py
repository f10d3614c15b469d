"""What a worker and its download process tell each other. A failure is sent as the FarmError itself."""

from dataclasses import dataclass

from farm_worker.runners.sources.selection import Selection


@dataclass(frozen=True)
class HubRequest:
    repository: str
    revision: str
    selection: Selection
    was_loaded_before: bool
    """Whether any worker has loaded the model. If so, the repository exists, and what is cached is good enough."""


@dataclass(frozen=True)
class Asking:
    """The process has started, and asks the Hub which commit the revision is."""


@dataclass(frozen=True)
class Progress:
    """Sent a few times a second, from the Hub's first answer on."""

    done_bytes: int
    total_bytes: int
    received_bytes: int
    """From the network. Xet receives much more than it has yet written."""


@dataclass(frozen=True)
class Finished:
    commit: str
