"""Chooses the next delivery, so that receivers take turns however many deliveries each is due.

Receivers form a tree: accounts, an account's hosts, a host's paths. Turns go round at each level.
Each step is one descent of the index `deliveries_by_receiver`, so a backlog is stepped over unread.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime

from farm.server.db import ByIndex, Row, Tx

Branch = tuple[int, ...]
"""An account's id, then perhaps the hash of a host, then perhaps the hash of a path."""

LEVELS = ("account_id", "hashtextextended(lanes[2], 0)", "hashtextextended(lanes[3], 0)")
MOST_IN_FLIGHT = (64, 16, 8)
"""For one account, one of its hosts, and one path there. A slow receiver fills only its own."""
MOST_REMEMBERED_TURNS = 10_000
CANDIDATES = 100
"""How many of a path's deliveries are looked at, for one that needn't wait for an earlier event."""

DUE = "status = 'pending' AND due_at <= now() AND (sending_until IS NULL OR sending_until < now())"

RESERVE = ByIndex(f"""
UPDATE deliveries SET sending_until = now() + make_interval(secs => %(seconds)s) WHERE id = (
    SELECT free.id
    FROM (SELECT id, subject, created_at, due_at FROM deliveries
          WHERE {DUE} AND {LEVELS[0]} = %(key0)s AND {LEVELS[1]} = %(key1)s AND {LEVELS[2]} = %(key2)s
          ORDER BY due_at LIMIT {CANDIDATES}) d,
    LATERAL (SELECT id FROM deliveries WHERE id = d.id AND {DUE}
             AND NOT EXISTS (SELECT FROM deliveries WHERE subject = d.subject AND sending_until >= now() OFFSET 0)
             AND NOT EXISTS (SELECT FROM deliveries WHERE subject = d.subject AND status = 'pending' AND failures = 0
                             AND created_at < d.created_at AND due_at <= d.due_at OFFSET 0)
             FOR UPDATE SKIP LOCKED) free
    LIMIT 1)
RETURNING id, account_id, job_id, request_id, type, url, record, created_at, failures,
          extract(epoch FROM now() - trying_since)::float AS age_seconds,
          (SELECT link_secret FROM accounts WHERE id = account_id)""")
"""A job's events go one at a time, and each is first tried after those before it."""


@dataclass(frozen=True)
class Reserved:
    """A delivery that one courier may send."""

    receiver: Branch
    id: str
    account_id: int
    job_id: str | None
    request_id: str | None
    type: str
    url: str
    record: Row
    created_at: datetime
    failures: int
    age_seconds: float
    link_secret: str = field(repr=False)


class Turns:
    def __init__(self) -> None:
        self._last_served: dict[Branch, int] = {}

    def reserve_next(self, tx: Tx, busy: Iterable[Branch], seconds: float) -> Reserved | None:
        """Reserve a due delivery for so many seconds. `busy` has the receiver of each that is in flight."""
        in_flight = Counter(branch for receiver in busy for branch in _branches_of(receiver))
        for receiver in self._receivers_with_room(tx, (), in_flight):
            if row := tx.first(dict, RESERVE, seconds=seconds, **_keys(receiver)):
                self._note_turn(receiver)
                return Reserved(receiver, **row)
        return None

    def _receivers_with_room(self, tx: Tx, parent: Branch, in_flight: Counter[Branch]) -> Iterator[Branch]:
        for key in self._due_children(tx, parent):
            branch = (*parent, key)
            if in_flight[branch] >= MOST_IN_FLIGHT[len(parent)]:
                continue
            if len(branch) == len(LEVELS):
                yield branch
            else:
                yield from self._receivers_with_room(tx, branch, in_flight)

    def _due_children(self, tx: Tx, parent: Branch) -> Iterator[int]:
        """Yield each child that has a delivery due, starting after the child that was served last."""
        last_served = self._last_served.get(parent)
        key = last_served
        while (key := _next_due_child(tx, parent, key)) is not None:
            yield key
        if last_served is None:
            return
        while (key := _next_due_child(tx, parent, key)) is not None and key <= last_served:
            yield key
            if key == last_served:
                return

    def _note_turn(self, receiver: Branch) -> None:
        if len(self._last_served) > MOST_REMEMBERED_TURNS:
            self._last_served.clear()
        for branch in _branches_of(receiver):
            self._last_served[branch[:-1]] = branch[-1]


def _branches_of(receiver: Branch) -> list[Branch]:
    return [receiver[: depth + 1] for depth in range(len(receiver))]


def _keys(branch: Branch) -> dict[str, int]:
    return {f"key{depth}": key for depth, key in enumerate(branch)}


def _next_due_child(tx: Tx, parent: Branch, after: int | None) -> int | None:
    depth = len(parent)
    conditions = [DUE, *(f"{LEVELS[above]} = %(key{above})s" for above in range(depth))]
    if after is not None:
        conditions.append(f"{LEVELS[depth]} > %(after)s")
    statement = f"""SELECT {LEVELS[depth]} FROM deliveries WHERE {" AND ".join(conditions)}
                    ORDER BY {", ".join(LEVELS[depth:])} LIMIT 1"""
    return tx.first(int, ByIndex(statement), after=after, **_keys(parent))
