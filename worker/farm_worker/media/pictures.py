"""Reads pictures and masks as phones and editors save them, into the upright sRGB that a model expects."""

import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

import numpy as np
import pi_heif  # type: ignore[import-untyped]
from PIL import Image, ImageCms, ImageOps

from farm.spec import limits

FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
SRGB = ImageCms.createProfile("sRGB")
PREMULTIPLIED = {"LA": "La", "RGBA": "RGBa"}
HUGE_PIXELS = 2**24
STRIP_PIXELS = 2**20
Size = tuple[int, int]

pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def open_picture(source: Path | IO[bytes], shown_at: Size | None = None) -> Image.Image:
    """Decode a picture: upright and in 8 bits, with its transparency and its profile.

    A JPEG is decoded no larger than is of use at the size `shown_at`.
    """
    with Image.open(source, formats=FORMATS) as opened:
        if opened.width * opened.height > limits.INPUT_PIXELS:
            raise Image.DecompressionBombError
        if shown_at:
            useful_side = 2 * max(shown_at)
            opened.draft(None, (useful_side, useful_side))
        ImageOps.exif_transpose(opened, in_place=True)
    profile = opened.info.get("icc_profile")
    picture = _in_ordinary_mode(opened)
    picture.info = {"icc_profile": profile}
    return picture


def _in_ordinary_mode(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        return _by_strips(picture, _deep_grey_to_8_bits, "L", picture.width)
    if picture.has_transparency_data:
        mode = "LA" if picture.mode in ("1", "L", "LA") else "RGBA"
    elif picture.mode in ("L", "RGB", "CMYK"):
        mode = picture.mode
    else:
        mode = "L" if picture.mode == "1" else "RGB"
    return picture if mode == picture.mode else picture.convert(mode)


def _deep_grey_to_8_bits(picture: Image.Image) -> Image.Image:
    """Scale the values, which `convert` would clip."""
    scale = 255 if picture.mode == "F" else 1 / 257
    grey = np.nan_to_num(np.asarray(picture, np.float32) * scale)
    return Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))


def _by_strips(
    picture: Image.Image, change: Callable[[Image.Image], Image.Image], mode: str, width: int
) -> Image.Image:
    """Change a few rows at a time, so that a huge picture is never copied whole."""
    changed = Image.new(mode, (width, picture.height))
    rows = max(1, STRIP_PIXELS // picture.width)
    for top in range(0, picture.height, rows):
        strip = picture.crop((0, top, picture.width, min(top + rows, picture.height)))
        changed.paste(change(strip), (0, top))
    return changed


def as_colour(picture: Image.Image, size: Size) -> Image.Image:
    """Fit a picture to a size by cropping, never by stretching. Transparency is laid on white."""
    is_huge = picture.width * picture.height > HUGE_PIXELS
    if is_huge and picture.has_transparency_data and picture.width > size[0]:
        fitted = _shrink_transparent(picture, size)
    else:
        fitted = ImageOps.fit(picture, size, Image.Resampling.LANCZOS)
    opaque = fitted.convert(fitted.mode.removesuffix("A"))
    colour = _to_srgb(opaque, picture.info.get("icc_profile"))
    if not fitted.has_transparency_data:
        return colour
    return Image.composite(colour, Image.new("RGB", size, "white"), fitted.getchannel("A"))


def _shrink_transparent(picture: Image.Image, size: Size) -> Image.Image:
    """What `ImageOps.fit` gives, but for rounding, without its premultiplied copy of the whole picture."""
    width, height = size
    scale = min(picture.width / width, picture.height / height)
    left = max(0, (picture.width - width * scale) / 2)
    top = max(0, (picture.height - height * scale) / 2)
    mode = PREMULTIPLIED[picture.mode]

    def narrow(strip: Image.Image) -> Image.Image:
        kept = (left, 0, picture.width - left, strip.height)
        return strip.convert(mode).resize((width, strip.height), Image.Resampling.LANCZOS, kept)

    narrowed = _by_strips(picture, narrow, mode, width)
    fitted = narrowed.resize(size, Image.Resampling.LANCZOS, (0, top, width, picture.height - top))
    return fitted.convert(picture.mode)


def _to_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        # As in browsers, a profile that is damaged or is for another mode counts for nothing.
        with suppress(ImageCms.PyCMSError):
            converted = ImageCms.profileToProfile(picture, io.BytesIO(profile), SRGB, outputMode="RGB")
            return cast(Image.Image, converted)
    return picture.convert("RGB")


def as_mask(picture: Image.Image, size: Size) -> Image.Image:
    """Fit a mask to a size, white where to repaint. If a hole was erased in it, that is the place."""
    grey = _erased_hole(picture) or picture.convert("L")
    # A sharper filter would ring at the edges.
    return ImageOps.fit(grey, size, Image.Resampling.BILINEAR).convert("RGB")


def _erased_hole(picture: Image.Image) -> Image.Image | None:
    if not picture.has_transparency_data:
        return None
    alpha = picture.getchannel("A")
    least_opaque, _ = cast(tuple[int, int], alpha.getextrema())
    return ImageOps.invert(alpha) if least_opaque < 128 else None


def encode_picture(picture: Image.Image, file_format: str, **options: int) -> bytes:
    """A picture's file, for the caller to write: Pillow's own writes can miss a full disk."""
    encoded = io.BytesIO()
    picture.save(encoded, file_format, **options)
    return encoded.getvalue()
