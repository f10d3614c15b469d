"""Uploaded weights. Each piece of a file is stored once, by its hash; a bundle is a manifest of files and their pieces.

The manifest is stored like a piece, and keeps its pieces for as long as a model, a LoRA or a job keeps it.
A piece that was lost or damaged is written again under its old key, which mends everything that holds it.
"""

import hashlib
import io
import json
import secrets
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import accumulate
from tempfile import SpooledTemporaryFile

from sqlalchemy import exists, func, literal, select, update
from sqlalchemy.dialects.postgresql import insert

from farm.server.db import Database, Tx
from farm.server.db.schema import holds
from farm.server.db.schema import objects as table
from farm.server.storage import ledger, objects, safetensors
from farm.server.storage.bucket import Bucket
from farm.server.storage.ledger import StoredObject
from farm.spec.errors import Conflict, NotFound
from farm.spec.values import refused
from farm.spec.weights import GGUF_MAGIC

TOMORROW = func.now() + timedelta(days=1)
KEEP = update(table).values(sweep_at=TOMORROW, keep_until=TOMORROW)
"""Gives time to upload the rest of a large model, and to name it."""
PIECE_COLUMNS = (table.c.key, table.c.bytes, table.c.sha256)
HASHED_BYTES = 2**30
"""How much of the pieces that one request asks about is read back. The rest is checked by size."""


@dataclass(frozen=True)
class WeightsPiece(StoredObject):
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Bundle:
    files: dict[str, list[WeightsPiece]]

    @property
    def pieces(self) -> list[WeightsPiece]:
        return [piece for pieces in self.files.values() for piece in pieces]

    @property
    def size(self) -> int:
        return sum(map(self.size_of, self.files))

    def size_of(self, path: str) -> int:
        return sum(piece.bytes for piece in self.files[path])

    def tensor_names(self, bucket: Bucket, path: str, param: str) -> list[str]:
        read_start = partial(_read_start, bucket, self.files[path])
        return safetensors.tensor_names(param, self.size_of(path), read_start)

    def check_weights(self, bucket: Bucket, path: str, param: str) -> None:
        """Refuse a file of weights that isn't what its name says."""
        if path.endswith(".safetensors"):
            self.tensor_names(bucket, path, param)
        elif path.endswith(".gguf") and _read_start(bucket, self.files[path], len(GGUF_MAGIC)) != GGUF_MAGIC:
            raise refused(param, "It is not a GGUF file. Download it again.")


def _read_start(bucket: Bucket, pieces: Iterable[WeightsPiece], count: int) -> bytes:
    start = io.BytesIO()
    for piece in pieces:
        if piece.bytes and start.tell() < count:
            try:
                _, chunks = bucket.read(piece.key, most=count - start.tell())
            except NotFound:
                raise _lacking(piece.sha256) from None
            start.writelines(chunks)
    return start.getvalue()


def _lacking(sha256: str) -> Conflict:
    message = f"The farm has no piece of weights with the hash {sha256}. Upload the weights again."
    return Conflict(message, code="weights_missing")


def missing(db: Database, bucket: Bucket, hashes: Collection[str]) -> list[str]:
    """Those that must be uploaded: the farm never had them, or the bucket has lost or damaged them."""
    with db.begin() as tx:
        known = _keep(tx, hashes)
        reported = select(table.c.key).where(table.c.sha256.in_(hashes), table.c.damaged)
        damaged = set(tx.all(str, reported))
    pieces = [piece for piece in known if piece.key not in damaged]
    hashed = bisect_right(list(accumulate(piece.bytes for piece in pieces)), HASHED_BYTES)
    damaged |= objects.find_damaged(bucket, pieces[:hashed], read_whole=True)
    damaged |= objects.find_damaged(bucket, pieces[hashed:], read_whole=False)
    good = {piece.sha256 for piece in pieces if piece.key not in damaged}
    return [sha256 for sha256 in dict.fromkeys(hashes) if sha256 not in good]


def _keep(tx: Tx, hashes: Collection[str]) -> list[WeightsPiece]:
    """Keep from the sweep those pieces that are recorded, and return them."""
    return tx.all(WeightsPiece, KEEP.where(table.c.sha256.in_(hashes)).returning(*PIECE_COLUMNS))


def store_piece(db: Database, bucket: Bucket, sha256: str, chunks: Iterable[bytes]) -> None:
    """Write a piece, over any copy that the farm has."""
    with SpooledTemporaryFile(2**20) as content:
        digest = hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
            content.write(chunk)
        if digest.hexdigest() != sha256:
            raise refused("sha256", f"The body's is {digest.hexdigest()}. Did the file change during the upload?")
        with db.begin() as tx:
            key = _choose_key(tx, bucket, sha256, content.tell())
        content.seek(0)
        bucket.upload(key, content)
    with db.begin() as tx:
        # Of two first uploads at once, one takes the hash, and the other's copy is swept.
        tx.lock(sha256)
        other = table.alias()
        taken = exists().where(other.c.sha256 == sha256, other.c.key != key)
        tx.run(KEEP.where(table.c.key == key, ~taken).values(sha256=sha256, damaged=False))


def _choose_key(tx: Tx, bucket: Bucket, sha256: str, size: int) -> str:
    """The key of the piece's recorded copy, or else a new one: a sweep may be deleting an earlier copy."""
    if known := _keep(tx, [sha256]):
        return known[0].key
    key = bucket.key("weights", f"{sha256}-{secrets.token_hex(4)}")
    ledger.record_content(tx, StoredObject(key, size, sha256))
    return key


def _by_hash(pieces: Iterable[WeightsPiece], wanted: Iterable[str]) -> dict[str, WeightsPiece]:
    """Index pieces by their hashes. Raises unless all that are wanted are among them."""
    found = {piece.sha256: piece for piece in pieces}
    for sha256 in wanted:
        if sha256 not in found:
            raise _lacking(sha256)
    return found


def _locate(tx: Tx, hashes: Collection[str]) -> dict[str, WeightsPiece]:
    pieces = tx.all(WeightsPiece, select(*PIECE_COLUMNS).where(table.c.sha256.in_(hashes)))
    return _by_hash(pieces, hashes)


def gather(tx: Tx, files: Mapping[str, list[str]]) -> Bundle:
    """The bundle of these files, each given as the hashes of its pieces."""
    found = _locate(tx, [sha256 for hashes in files.values() for sha256 in hashes])
    return Bundle({path: [found[sha256] for sha256 in hashes] for path, hashes in files.items()})


def seal(db: Database, bucket: Bucket, bundle: Bundle) -> str:
    """Store a bundle's manifest. Returns its hash, which is the bundle's name."""
    listed = {path: [piece.sha256 for piece in pieces] for path, pieces in bundle.files.items()}
    manifest = json.dumps(listed, sort_keys=True).encode()
    sha256 = hashlib.sha256(manifest).hexdigest()
    store_piece(db, bucket, sha256, [manifest])
    return sha256


def hold(tx: Tx, sha256: str, bundle: Bundle) -> str:
    """Make a sealed bundle's manifest keep its pieces. Returns its key, which this transaction must store in a row."""
    hashes = [sha256, *(piece.sha256 for piece in bundle.pieces)]
    statement = update(table).where(table.c.sha256.in_(hashes)).values(keep_until=None)
    found = _by_hash(tx.all(WeightsPiece, statement.returning(*PIECE_COLUMNS)), hashes)
    key = found[sha256].key
    pieces = select(literal(key), table.c.key).where(table.c.sha256.in_(hashes), table.c.key != key)
    tx.run(insert(holds).from_select(["holder", "key"], pieces).on_conflict_do_nothing())
    return key


def read(db: Database, bucket: Bucket, sha256: str) -> Bundle:
    with db.read() as tx:
        manifest = _locate(tx, [sha256])[sha256]
    text = b"".join(read_piece(db, bucket, manifest))
    with db.read() as tx:
        return gather(tx, json.loads(text))


def read_piece(db: Database, bucket: Bucket, piece: WeightsPiece) -> Iterator[bytes]:
    """A piece's bytes, which can be trusted only once they have all been taken."""
    try:
        _, chunks = objects.stream(bucket, piece)
        yield from chunks
    except NotFound:
        with db.begin() as tx:  # so that the next upload sends it again
            tx.run(update(table).where(table.c.key == piece.key).values(damaged=True))
        message = "The bucket's copy of the weights is damaged. Upload them again."
        raise Conflict(message, code="weights_missing") from None
