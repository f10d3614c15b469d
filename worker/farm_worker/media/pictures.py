"""Reads pictures as phones and editors save them, into the upright sRGB that a model expects."""

import io
from collections.abc import Callable
from contextlib import suppress
from typing import IO, cast

import numpy as np
import pi_heif  # type: ignore[import-untyped]
from PIL import Image, ImageCms, ImageOps

from farm.spec import limits
from farm.spec.sizes import Size
from farm_worker.media import colours

FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
SRGB = ImageCms.createProfile("sRGB")
PREMULTIPLIED = {"LA": "La", "RGBA": "RGBa"}
HUGE_PIXELS = 2**24
STRIP_PIXELS = 2**20

pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def open_picture(file: IO[bytes], shown_at: Size | None = None) -> Image.Image:
    """Decode a picture, and `tidy` it. A JPEG is decoded no larger than is of use at the size `shown_at`."""
    with Image.open(file, formats=FORMATS) as opened:
        require_within_limit(opened.size)
        tags = colours.tags_of_picture(opened, file)
        if shown_at:
            useful_side = 2 * max(shown_at)
            opened.draft(None, (useful_side, useful_side))
        return tidy(opened, tags)


def require_within_limit(size: Size) -> None:
    if size[0] * size[1] > limits.INPUT_PIXELS:
        raise Image.DecompressionBombError


def tidy(picture: Image.Image, tags: colours.Tags) -> Image.Image:
    """Make a picture upright and 8 bits deep. It keeps its transparency, and what names its colours."""
    ImageOps.exif_transpose(picture, in_place=True)
    profile = picture.info.get("icc_profile")
    tidied = _in_ordinary_mode(picture)
    tidied.info = {"icc_profile": profile, "colour_tags": tags}
    return tidied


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
    colour = _to_srgb(opaque, picture.info.get("icc_profile"), picture.info.get("colour_tags", colours.UNTAGGED))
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


def _to_srgb(picture: Image.Image, profile: bytes | None, tags: colours.Tags) -> Image.Image:
    """A profile counts before tags, but for HDR, which a profile can't describe."""
    if profile and not tags.is_hdr:
        # As in browsers, a profile that is damaged or is for another mode counts for nothing.
        with suppress(ImageCms.PyCMSError):
            converted = ImageCms.profileToProfile(picture, io.BytesIO(profile), SRGB, outputMode="RGB")
            return cast(Image.Image, converted)
    if tags.is_ordinary:
        return picture.convert("RGB")
    return colours.picture_to_srgb(picture, tags)


def encode_picture(picture: Image.Image, file_format: str, **options: int) -> bytes:
    """A picture's file, for the caller to write: Pillow's own writes can miss a full disk."""
    encoded = io.BytesIO()
    picture.save(encoded, file_format, **options)
    return encoded.getvalue()
