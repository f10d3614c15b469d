"""Tells a file's format from its first bytes, and says which formats each kind of input takes.

Nothing is decoded, so the API can use it. The worker has the last word on a file that passes.
"""

import re
from typing import IO

from farm.server.storage import safetensors
from farm.spec.card import Card, InputKind
from farm.spec.request import SOUNDTRACK

HEAD_BYTES = 2048
SIGNATURES = {
    "empty": rb"\Z",
    "text": rb"[^\x00-\x08\x0e-\x1a\x1c-\x1f\xff]+\Z",
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "GIF": rb"GIF8[79]a",
    "WebP": rb"RIFF....WEBP",
    "TIFF": rb"II[*+\x00][\x00*]|MM[\x00*][*+\x00]",
    "BMP": rb"BM",
    "AVIF": rb"....ftypavi[fs]",
    "HEIC": rb"....ftyp(he[iv][cmsx]|m[is]f1)",
    "MP4": rb"....(ftyp|styp|moov|moof|mdat|sidx|free|skip|wide|junk|pnot|uuid)",
    "Matroska": rb"\x1a\x45\xdf\xa3",
    "AVI": rb"RIFF....AVI",
    "WAV": rb"RIFF....WAVE",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "PDF": rb"%PDF",
    "TS": rb".{0,1024}?G((.{187}G){3}|(.{191}G){3}|(.{203}G){3})",  # a G begins each packet
}
"""The first that matches counts. Other formats of sound are left `unknown`, and to the worker."""

PICTURES = {"PNG", "JPEG", "GIF", "WebP", "TIFF", "BMP", "AVIF", "HEIC"}
VIDEOS = {"MP4", "Matroska", "AVI", "TS", "zip"}
TAKEN: dict[InputKind, set[str]] = {
    "image": PICTURES | VIDEOS,
    "mask": PICTURES | VIDEOS,
    "video": VIDEOS | {"GIF", "WebP", "PNG", "AVIF"},
    "audio": VIDEOS - {"zip"} | {"WAV", "unknown"},
    "tensor": {"safetensors"},
}
PICTURE = "a PNG, JPEG, WebP, AVIF, HEIC, TIFF, BMP or GIF picture"
EXPECTED: dict[InputKind, str] = {
    "image": PICTURE,
    "mask": PICTURE,
    "video": "an MP4, MOV, WebM, AVI or TS video, an animated picture, or a zip of frames",
    "audio": "a WAV, FLAC, MP3, Ogg, AAC, AIFF, CAF or video file with sound",
    "tensor": "a safetensors file",
}


def format_of(content: IO[bytes]) -> str:
    """One of `SIGNATURES`, "safetensors" or "unknown". The file is left at its start."""
    content.seek(0)
    head = content.read(HEAD_BYTES)
    content.seek(0)
    if safetensors.begins_one(head):
        return "safetensors"
    matches = (name for name, pattern in SIGNATURES.items() if re.match(pattern, head, re.DOTALL))
    return next(matches, "unknown")


def kind_of(name: str, card: Card) -> InputKind:
    if name == SOUNDTRACK:
        return "audio"
    return card.input_kinds.get(name, "video" if name == "video" else "image")


def takes(card: Card, name: str, file_format: str) -> bool:
    """Whether a model's input may be a file of this format."""
    # As a refiner does, an image-to-image pipeline may go on from latents in place of a picture.
    may_refine = name == "image" and card.kind == "image" and card.outputs_latents
    if may_refine and file_format == "safetensors":
        return True
    return file_format in TAKEN[kind_of(name, card)]
