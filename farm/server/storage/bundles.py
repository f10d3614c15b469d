"""Uploaded weights. Each piece of a file is stored once, by its hash; a bundle is a manifest of files and their pieces.

The manifest is stored like a piece, and keeps its pieces for as long as a model, a LoRA or a job keeps it.
"""

import hashlib
import io
import json
import secrets
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from tempfile import SpooledTemporaryFile

from farm.server.db import Database, Tx
from farm.server.storage import ledger, safetensors
from farm.server.storage.bucket import Bucket
from farm.spec.errors import Conflict, NotFound
from farm.spec.values import refused

KEEP = "sweep_at = now() + interval '1 day'"
"""Time to upload the rest of a large model, and to name it."""


@dataclass(frozen=True)
class Piece:
    sha256: str
    key: str
    bytes: int


@dataclass(frozen=True)
class Bundle:
    files: dict[str, list[Piece]]

    @property
    def pieces(self) -> list[Piece]:
        return [piece for pieces in self.files.values() for piece in pieces]

    @property
    def size(self) -> int:
        return sum(piece.bytes for piece in self.pieces)

    def tensor_names(self, bucket: Bucket, path: str, param: str) -> list[str]:
        pieces = self.files[path]
        size = sum(piece.bytes for piece in pieces)
        return safetensors.tensor_names(param, size, partial(_read_start, bucket, pieces))


def _read_start(bucket: Bucket, pieces: Iterable[Piece], count: int) -> bytes:
    start = io.BytesIO()
    for piece in pieces:
        if piece.bytes and start.tell() < count:
            start.writelines(bucket.read(piece.key, most=count - start.tell())[1])
    return start.getvalue()


def missing(tx: Tx, hashes: Collection[str]) -> list[str]:
    """Those that are stored are kept a while longer, since the caller won't send them."""
    rows = tx.all(f"UPDATE objects SET {KEEP} WHERE sha256 = ANY(%(hashes)s) RETURNING sha256", hashes=list(hashes))
    stored = {row["sha256"] for row in rows}
    return [sha256 for sha256 in dict.fromkeys(hashes) if sha256 not in stored]


def store_piece(db: Database, bucket: Bucket, sha256: str, chunks: Iterable[bytes]) -> None:
    # A key is never used twice, so a sweep that is deleting an earlier copy can't delete this one.
    key, digest = bucket.key("weights", f"{sha256}-{secrets.token_hex(4)}"), hashlib.sha256()
    with SpooledTemporaryFile(2**20) as content:
        for chunk in chunks:
            digest.update(chunk)
            content.write(chunk)
        if digest.hexdigest() != sha256:
            raise refused("sha256", f"The body's is {digest.hexdigest()}. Did the file change during the upload?")
        with db.begin() as tx:
            if not missing(tx, [sha256]):
                return
            ledger.record(tx, key)
        size = content.tell()
        content.seek(0)
        bucket.upload(key, content)
    with db.begin() as tx:
        tx.lock(sha256)
        tx.run(
            f"""UPDATE objects SET sha256 = %(sha256)s, bytes = %(size)s, {KEEP}
                WHERE key = %(key)s AND NOT EXISTS (SELECT FROM objects WHERE sha256 = %(sha256)s)""",
            sha256=sha256,
            size=size,
            key=key,
        )


def _locate(tx: Tx, hashes: Collection[str]) -> dict[str, Piece]:
    rows = tx.all("SELECT sha256, key, bytes FROM objects WHERE sha256 = ANY(%(all)s) FOR SHARE", all=list(hashes))
    found = {row["sha256"]: Piece(**row) for row in rows}
    for sha256 in hashes:
        if sha256 not in found:
            message = f"The farm has no piece of weights with the hash {sha256}. Upload the weights again."
            raise Conflict(message, code="weights_missing")
    return found


def gather(tx: Tx, files: Mapping[str, list[str]]) -> Bundle:
    found = _locate(tx, [sha256 for hashes in files.values() for sha256 in hashes])
    return Bundle({path: [found[sha256] for sha256 in hashes] for path, hashes in files.items()})


def seal(db: Database, bucket: Bucket, bundle: Bundle) -> str:
    """Store its manifest, whose hash is its name."""
    listed = {path: [piece.sha256 for piece in pieces] for path, pieces in bundle.files.items()}
    manifest = json.dumps(listed, sort_keys=True).encode()
    store_piece(db, bucket, sha256 := hashlib.sha256(manifest).hexdigest(), [manifest])
    return sha256


def hold(tx: Tx, sha256: str, bundle: Bundle) -> str:
    """The key of a sealed bundle. The same transaction must store it in a row."""
    found = _locate(tx, [sha256, *(piece.sha256 for piece in bundle.pieces)])
    key = found.pop(sha256).key
    tx.run(
        "INSERT INTO holds SELECT %(holder)s, unnest(%(keys)s::text[]) ON CONFLICT DO NOTHING",
        holder=key,
        keys=[piece.key for piece in found.values()],
    )
    return key


def read(db: Database, bucket: Bucket, sha256: str) -> Bundle:
    with db.begin() as tx:
        manifest = _locate(tx, [sha256])[sha256]
    text = b"".join(verified(db, bucket, manifest))
    with db.begin() as tx:
        return gather(tx, json.loads(text))


def verified(db: Database, bucket: Bucket, piece: Piece) -> Iterable[bytes]:
    """Its bytes, which can be trusted only once they have all been taken."""
    digest = hashlib.sha256()
    with suppress(NotFound):
        for chunk in bucket.read(piece.key)[1]:
            digest.update(chunk)
            yield chunk
    if digest.hexdigest() != piece.sha256:
        with db.begin() as tx:  # so that the next upload sends it again
            tx.run("UPDATE objects SET sha256 = NULL WHERE key = %(key)s", key=piece.key)
        raise Conflict("The bucket's copy of the weights is damaged. Upload them again.", code="weights_missing")
