"""The names that shots are saved under. Whatever a list says, each is one plain file name on every system."""

import re
import unicodedata
from pathlib import PurePath

from farm.spec.job import FILE_TYPES
from farm.spec.request import Format

FORMAT_OF_SUFFIX: dict[str, Format] = {suffix: name for name, (suffix, _) in FILE_TYPES.items()} | {".jpeg": "jpeg"}
WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d|conin\$|conout\$) *(\.|$)", re.IGNORECASE)
STEM_BYTES = 200


def format_of(name: str) -> Format | None:
    return FORMAT_OF_SUFFIX.get(PurePath(name).suffix.lower())


def stem(name: str) -> str:
    """A name without its format's suffix, made safe: one file, not hidden, that Windows allows too."""
    bare = name.rpartition(".")[0] if format_of(name) else name
    plain = re.sub(r'[/\\:*?"<>|\x00-\x1f\x7f-\x9f]', "_", unicodedata.normalize("NFC", bare))
    plain = plain.encode()[:STEM_BYTES].decode(errors="ignore")
    plain = re.sub(r"^[.\s-]+", "_", plain)
    plain = plain.rstrip(". ") or "_"
    return f"_{plain}" if WINDOWS_DEVICE.match(plain) else plain


def slug(prompt: str) -> str:
    """A prompt's first words, for a shot that has no name."""
    words = re.findall(r"\w+", prompt[:200].lower())
    return "-".join(words)[:40].strip("-") or "shot"


def numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}-{index}" for index in range(count)] if count > 1 else [stem]
