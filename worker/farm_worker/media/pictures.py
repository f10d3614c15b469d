"""Reads pictures and masks as phones and editors save them, into the upright sRGB that a model expects."""

import io
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
import pi_heif  # type: ignore[import-untyped]
from PIL import Image, ImageCms, ImageOps

from farm.spec import limits

FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
SRGB = ImageCms.createProfile("sRGB")
Size = tuple[int, int]

pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def open_picture(source: Path | IO[bytes], shown_at: Size | None = None) -> Image.Image:
    """Upright and in 8 bits, with its transparency and its profile. A JPEG is decoded no larger than is of use."""
    with Image.open(source, formats=FORMATS) as opened:
        if opened.width * opened.height > limits.INPUT_PIXELS:
            raise Image.DecompressionBombError
        if shown_at:
            opened.draft(None, (2 * max(shown_at),) * 2)
        picture = ImageOps.exif_transpose(opened)
    profile = picture.info.get("icc_profile")
    if picture.mode.startswith(("I", "F")):  # deep grey, which convert() would clip
        scale = 255 if picture.mode == "F" else 1 / 257
        grey = np.nan_to_num(np.asarray(picture, np.float32) * scale)
        picture = Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        picture = picture.convert("LA" if picture.mode in ("1", "L", "LA") else "RGBA")
    elif picture.mode not in ("L", "RGB", "CMYK"):
        picture = picture.convert("L" if picture.mode == "1" else "RGB")
    picture.info = {"icc_profile": profile}
    return picture


def as_colour(picture: Image.Image, size: Size) -> Image.Image:
    """Cropped to the shape, never stretched. Transparency is laid on white."""
    fitted = ImageOps.fit(picture, size, Image.Resampling.LANCZOS)
    colour = _srgb(fitted.convert(fitted.mode.removesuffix("A")), picture.info.get("icc_profile"))
    if not fitted.has_transparency_data:
        return colour
    return Image.composite(colour, Image.new("RGB", size, "white"), fitted.getchannel("A"))


def _srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    # As in browsers, a profile that is damaged or is for another mode counts for nothing.
    with suppress(ImageCms.PyCMSError):
        if profile and (converted := ImageCms.profileToProfile(picture, io.BytesIO(profile), SRGB, outputMode="RGB")):
            return converted
    return picture.convert("RGB")


def as_mask(picture: Image.Image, size: Size) -> Image.Image:
    """White is what to repaint. In a picture with a hole erased, the hole is, and the colours mean nothing."""
    alpha = picture.getchannel("A") if picture.has_transparency_data else None
    erased = alpha and np.asarray(alpha).min() < 128
    grey = ImageOps.invert(alpha) if alpha and erased else picture.convert("L")
    return ImageOps.fit(grey, size, Image.Resampling.BILINEAR).convert("RGB")  # a sharper filter would ring at edges
