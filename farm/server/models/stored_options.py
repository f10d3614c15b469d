"""A model's options as its row holds them.

During an upgrade, older workers read every row, and one option that they don't know would stop them reading any. So
later options are kept inside `defaults`, which takes any JSON. An older worker then refuses only that one model.
"""

from typing import Any

from pydantic import ValidationError

from farm.spec.card import Options
from farm.spec.values import invalid, refused

FIRST_OPTIONS = {
    "about", "download_gb", "revision", "variant", "pipeline", "config", "scheduler", "dtype", "component_dtypes",
    "quantization", "offload", "vae_tiling", "vae_slicing", "attention", "block_cache", "fp8", "fp8_attention",
    "compile", "limits", "defaults", "refused", "needs", "sizes", "size_multiple", "fps", "min_frames", "window",
    "continuation",
}  # fmt: skip
LATER = "options_of_a_newer_farm"


def packed(options: Options) -> dict[str, Any]:
    if LATER in options.defaults:
        raise refused("options.defaults", f"No pipeline takes {LATER}. Leave it out.")
    row = options.model_dump(mode="json", exclude_unset=True, include=FIRST_OPTIONS)
    if later := options.model_dump(mode="json", exclude_unset=True, exclude=FIRST_OPTIONS):
        row["defaults"] = row.get("defaults", {}) | {LATER: later}
    try:
        Options(**row)
    except ValidationError as error:  # together, they may be too large for `defaults`
        raise invalid(error) from None
    return row


def unpacked(row: dict[str, Any]) -> dict[str, Any]:
    defaults = dict(row.get("defaults", {}))
    if LATER not in defaults:
        return row
    later: dict[str, Any] = defaults.pop(LATER)
    return row | later | {"defaults": defaults}
