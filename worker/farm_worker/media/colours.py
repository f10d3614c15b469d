"""Brings colours that a file names by tags, as H.273 numbers them, to sRGB. FFmpeg's swscale does the sums."""

import re
from dataclasses import dataclass
from typing import IO, Self

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, Interpolation, VideoReformatter
from PIL import Image

from farm.spec.sizes import Size

HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
WIDE_GAMUTS = (ColorPrimaries.BT2020, ColorPrimaries.SMPTE431, ColorPrimaries.SMPTE432)
SRGB_CURVE = ColorTrc.IEC61966_2_1
RGB_MATRIX = 0
UNSPECIFIED_MATRIX = 2
PNG_TAGS = re.compile(rb"\0\0\0\x04cICP(.)(.)", re.DOTALL)
PNG_HEAD_BYTES = 2**16


@dataclass(frozen=True)
class Tags:
    primaries: int
    transfer: int

    @classmethod
    def of_frame(cls, frame: av.VideoFrame | av.VideoCodecContext) -> Self:
        return cls(frame.color_primaries, frame.color_trc)

    @property
    def is_hdr(self) -> bool:
        return self.transfer in HDR

    @property
    def is_ordinary(self) -> bool:
        """Whether players show its values as they are."""
        return not self.is_hdr and self.primaries not in WIDE_GAMUTS


UNTAGGED = Tags(ColorPrimaries.UNSPECIFIED, ColorTrc.UNSPECIFIED)


def tags_of_picture(picture: Image.Image, file: IO[bytes]) -> Tags:
    """The tags of a picture that Pillow has opened from `file`. Pillow itself reads none."""
    if nclx := picture.info.get("nclx_profile"):  # HEIC
        return Tags(nclx["color_primaries"], nclx["transfer_characteristics"])
    position = file.tell()
    file.seek(0)
    tags = UNTAGGED
    if picture.format == "PNG" and (chunk := PNG_TAGS.search(file.read(PNG_HEAD_BYTES))):
        tags = Tags(ord(chunk[1]), ord(chunk[2]))
    if picture.format == "AVIF":
        with av.open(file, "r", "mov") as container:
            tags = Tags.of_frame(container.streams.video[0].codec_context)
    file.seek(position)
    return tags


def picture_to_srgb(picture: Image.Image, tags: Tags) -> Image.Image:
    frame = av.VideoFrame.from_ndarray(np.asarray(picture.convert("RGB")))
    return ColourConverter().map_to_srgb(frame, tags, "rgb24")


class ColourConverter:
    """For the frames of one video. It keeps its tables, which are slow to make."""

    def __init__(self) -> None:
        self._scaler = VideoReformatter()
        self._mapper = VideoReformatter()

    def picture(self, frame: av.VideoFrame, size: Size, *, with_alpha: bool) -> Image.Image:
        """Scale a frame, and bring it to sRGB."""
        shallow = "rgba" if with_alpha else "rgb24"
        deep = "rgba64le" if with_alpha else "rgb48le"
        tags = Tags.of_frame(frame)
        # In one step from YUV, swscale would map colours wrongly, by up to 17 levels.
        rgb = self._scaler.reformat(
            frame,
            *size,
            format=shallow if tags.is_ordinary else deep,
            interpolation=Interpolation.LANCZOS,
            src_colorspace=_guess_matrix(frame),
        )
        return Image.fromarray(rgb.to_ndarray()) if tags.is_ordinary else self.map_to_srgb(rgb, tags, shallow)

    def map_to_srgb(self, rgb: av.VideoFrame, tags: Tags, pixel_format: str) -> Image.Image:
        rgb.colorspace = RGB_MATRIX
        rgb.color_primaries = tags.primaries
        # Players show ordinary video by sRGB's curve, whichever it names.
        rgb.color_trc = tags.transfer if tags.is_hdr else SRGB_CURVE
        mapped = self._mapper.reformat(
            rgb, format=pixel_format, dst_color_trc=SRGB_CURVE, dst_color_primaries=ColorPrimaries.BT709
        )
        return Image.fromarray(mapped.to_ndarray())


def _guess_matrix(frame: av.VideoFrame) -> Colorspace | None:
    """For a frame that names none. Players go by its size, where swscale always takes BT.601."""
    if frame.colorspace != UNSPECIFIED_MATRIX or frame.format.is_rgb:
        return None
    if frame.color_primaries == ColorPrimaries.BT2020:
        return Colorspace.BT2020
    is_hd = frame.width >= 1280 or frame.height > 576
    return Colorspace.ITU709 if is_hd else None
