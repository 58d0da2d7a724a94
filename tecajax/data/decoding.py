"""Decodes an image file to upright 8-bit RGB."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageSequence

from tecajax.data.bit_depth import BitDepthError, has_high_bit_depth, scale_to_8_bits
from tecajax.data.image_formats import CAMERA_RAW_SUFFIXES, SUPPORTED_FORMATS
from tecajax.errors import InputError, summarize_error

_JPEG_START_MARKER, _JPEG_END_MARKER = b"\xff\xd8", b"\xff\xd9"
_JFIF_72_DPI_SEGMENT = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x01\x00\x48\x00\x48\x00\x00"
_MPO_ENTRIES_TAG = 0xB002
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(InputError):
    """The file yields no single image. `reason` is short enough for a status column."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read the image {path} ({reason}): replace or remove it.")
        self.reason = reason


def decode_image(
    path: Path, bit_depth: int | None = None, *, allow_truncated_jpeg: bool = False
) -> np.ndarray:
    """Returns uint8 pixels of shape (height, width, 3), with transparency composited on white.

    Args:
      path: The file, whose format is detected from its content.
      bit_depth: The significant bits, in [1, 16], of a 16-bit file that declares none.
      allow_truncated_jpeg: Whether a JPEG file that ends early is decoded partially.

    Raises:
      UnreadableImageError: If the file is damaged, unsupported, too large or has several frames.
      BitDepthError: If the sample range is ambiguous.
    """
    try:
        with _open_image(path, allow_truncated_jpeg) as image:
            return np.asarray(_convert_to_rgb(image, path, bit_depth))
    except BitDepthError:
        raise
    except Image.DecompressionBombError as error:  # Raised before any pixel is decoded.
        reason = f"too large: over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels"
        raise UnreadableImageError(path, reason) from error
    except Image.UnidentifiedImageError as error:
        reason = "not an image of a supported format" if path.stat().st_size else "empty file"
        raise UnreadableImageError(path, reason) from error
    except Exception as error:  # Pillow reports damage with errors of many types.
        reason = getattr(error, "strerror", None) or summarize_error(error)
        raise UnreadableImageError(path, reason) from error


def composite_on_white(image: Image.Image) -> Image.Image:
    """Converts an image of any 8-bit mode to RGB."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _open_image(path: Path, allow_truncated_jpeg: bool) -> Image.Image:
    file = io.BytesIO(path.read_bytes() + _JPEG_END_MARKER) if allow_truncated_jpeg else path
    try:
        return Image.open(file, formats=SUPPORTED_FORMATS)
    except Image.UnidentifiedImageError, ValueError:
        # Pillow parses the EXIF data of these two formats as it opens them, and fails on damage.
        with path.open("rb") as stream:
            header = stream.read(12)
        if header.startswith(_JPEG_START_MARKER):  # With a JFIF resolution, it skips the parsing.
            content = _JPEG_START_MARKER + _JFIF_72_DPI_SEGMENT + path.read_bytes()[2:]
        elif header.endswith(b"ftypavif"):  # The decoder ignores an item of an unknown type.
            content = path.read_bytes().replace(b"Exif", b"skip", 1)
        else:
            raise
        return Image.open(io.BytesIO(content), formats=SUPPORTED_FORMATS)


def _convert_to_rgb(image: Image.Image, path: Path, bit_depth: int | None) -> Image.Image:
    if image.format == "TIFF" and path.suffix.lower() in CAMERA_RAW_SUFFIXES:
        raise ValueError("camera raw files are not supported")
    if (frame_count := _count_frames(image)) > 1:
        raise ValueError(f"has {frame_count} frames; save one file per frame")
    pixels = image
    if has_high_bit_depth(image):
        pixels = scale_to_8_bits(image, path.read_bytes(), str(path), bit_depth)
    elif image.mode in ("I", "F"):
        raise ValueError("the range of signed, 32-bit or floating-point samples is unknown")
    pixels = composite_on_white(pixels)
    transpose = _get_exif_transpose(image)
    return pixels if transpose is None else pixels.transpose(transpose)


def _count_frames(image: Any) -> int:
    """Previews, pyramid levels, depth maps and gain maps belong to their frame."""
    if image.format == "MPO":
        entries = image.mpinfo[_MPO_ENTRIES_TAG]
        return sum(entry["Attribute"]["MPType"].startswith("Multi-Frame") for entry in entries)
    if image.format == "TIFF" and image.is_animated:
        pages = ImageSequence.Iterator(image)
        is_preview = [page.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1 for page in pages]  # type: ignore[attr-defined]
        image.seek(is_preview.index(0))
        return is_preview.count(0)
    return getattr(image, "n_frames", 1)


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Reads only the orientation tag, so that damage elsewhere in the EXIF data has no effect."""
    if image.format == "TIFF":  # The TIFF decoders have applied it.
        return None
    try:
        return _TRANSPOSE_BY_ORIENTATION.get(int(image.getexif()[ExifTags.Base.Orientation]))
    except Exception:  # The tag is absent, or Pillow reports damage with an error of any type.
        return None
