"""Sends weights as the API's reference says to, in pieces small enough that every file has several."""

import hashlib

import numpy as np
import safetensors.numpy


def lora_bytes(seed, size=64):
    values = np.random.default_rng(seed).random((2, size), np.float32)
    return safetensors.numpy.save({"block.lora_A.weight": values[0], "block.lora_B.weight": values[1]})


def send(site, content, piece_bytes=100):
    """Upload the pieces of a file that the farm lacks. Returns the hashes of all."""
    pieces = [content[start : start + piece_bytes] for start in range(0, len(content), piece_bytes)]
    hashes = [hashlib.sha256(piece).hexdigest() for piece in pieces]
    by_hash = dict(zip(hashes, pieces, strict=True))
    for sha256 in site.client.request("POST", "/v1/weights/missing", json={"pieces": hashes})["missing"]:
        site.client.request("PUT", f"/v1/weights/{sha256}", content=by_hash[sha256])
    return hashes


def add_lora(site, name, pinned=False, piece_bytes=300, **files):
    sent = {role: send(site, content, piece_bytes) for role, content in files.items()}
    return site.http.post("/v1/loras", json={"name": name, "pinned": pinned, **sent})


def add_model(site, name, files, piece_bytes=300, **options):
    sent = {path: send(site, content, piece_bytes) for path, content in files.items()}
    return site.http.post("/v1/models/uploaded", json={"name": name, "files": sent, "options": options})
