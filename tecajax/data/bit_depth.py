"""Scales images with 9 to 16 bits per sample to 8 bits."""

from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image

from tecajax.errors import InputError

MAX_BIT_DEPTH = 16
_FULL_RANGE = 2**MAX_BIT_DEPTH
# Sensors store up to 14 bits unscaled, so only a larger sample proves that the range is 16 bits.
_MIN_FULL_RANGE_SAMPLE = 2**14
_WHITE_IS_ZERO = 0  # A value of TIFF's PhotometricInterpretation tag.
_PLANAR = 2  # A value of TIFF's PlanarConfiguration tag.


class BitDepthError(InputError):
    """The sample range of a file is ambiguous, or contradicts `--bit-depth`."""


def has_high_bit_depth(image: Any) -> bool:
    """Checks an opened, unloaded image for unsigned grey or RGB samples of more than 8 bits."""
    if image.format == "PPM":
        return image.mode == "I" or _get_pnm_maximum(image) > 255
    if image.format == "PNG":
        return ";16" in image.tile[0].args
    if image.format == "TIFF" and image.mode in ("RGB", "RGBA"):
        return _get_tiff_bit_depth(image) > 8
    return image.mode.startswith("I;16")


def scale_to_8_bits(image: Any, content: bytes, name: str, bit_depth: int | None) -> Image.Image:
    """Decodes an image for which `has_high_bit_depth` holds.

    Args:
      image: The opened, unloaded Pillow image.
      content: The bytes of its file.
      name: The file's path, for error messages.
      bit_depth: The value of `--bit-depth`, in [1, 16]. It applies if the file declares no depth.
    """
    pnm_maximum = _get_pnm_maximum(image) if image.format == "PPM" else None
    samples = _read_samples(image, content)
    has_alpha = samples.ndim == 3 and samples.shape[2] == 4
    colors = samples[..., :3] if has_alpha else samples
    level_count = _get_declared_level_count(image, content, colors, pnm_maximum)
    level_count = level_count or _infer_level_count(int(colors.max()), name, bit_depth)
    scaled = _scale_samples(colors, level_count)
    tags = getattr(image, "tag_v2", {})
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        scaled = 255 - scaled
    if has_alpha:
        alpha = samples[..., 3]
        alpha_level_count = level_count if alpha.max() < level_count else _FULL_RANGE
        scaled = np.dstack([scaled, _scale_samples(alpha, alpha_level_count)])
    elif "transparency" in image.info:  # A grey PNG file names one transparent sample value.
        scaled[samples == image.info["transparency"]] = 255
    return Image.fromarray(scaled)


def scale_array_to_8_bits(samples: np.ndarray, name: str, bit_depth: int | None) -> np.ndarray:
    """Scales uint16 samples that declare no depth. The arguments are as for `scale_to_8_bits`."""
    return _scale_samples(samples, _infer_level_count(int(samples.max()), name, bit_depth))


def _scale_samples(samples: np.ndarray, level_count: int) -> np.ndarray:
    return (np.arange(_FULL_RANGE) * 256 // level_count).clip(0, 255).astype(np.uint8)[samples]


def _read_samples(image: Any, content: bytes) -> np.ndarray:
    """Returns the stored uint16 samples, of shape (height, width) or (height, width, 3 or 4)."""
    if image.mode.startswith("I;16"):
        return np.asarray(image)
    if image.format == "TIFF" and image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == _PLANAR:
        # OpenCV misreads separate planes. Pillow reads their high bytes, if they are compressed.
        samples = np.asarray(image, np.uint16) * 257 if image.use_load_libtiff else None
        if samples is None or samples[..., :3].max() < _MIN_FULL_RANGE_SAMPLE:
            raise ValueError("16-bit TIFF planes are not supported; save interleaved samples")
        return samples
    # Pillow drops the low byte of colour samples, and rescales PNM samples in a Python loop.
    samples = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None or samples.dtype != np.uint16:
        raise ValueError("truncated or unsupported 16-bit samples")
    return samples if samples.ndim == 2 else samples[..., [2, 1, 0, 3][: samples.shape[2]]]


def _get_declared_level_count(
    image: Any, content: bytes, colors: np.ndarray, pnm_maximum: int | None
) -> int | None:
    """Returns `None` if the file declares only the 16 bits of its container."""
    if image.format == "PNG":
        return _get_png_level_count(content, colors)
    level_count = pnm_maximum + 1 if pnm_maximum else 2 ** _get_tiff_bit_depth(image)
    return level_count if level_count < _FULL_RANGE else None


def _get_png_level_count(content: bytes, colors: np.ndarray) -> int | None:
    """Interprets sBIT. PNG requires samples scaled to 16 bits, but many cameras do not scale."""
    offset = content.find(b"sBIT", 0, content.find(b"IDAT"))
    bit_depth = content[offset + 4] if offset > 0 else 0
    if not 0 < bit_depth <= MAX_BIT_DEPTH:
        return None
    if bit_depth == MAX_BIT_DEPTH or colors.max() >= 2**bit_depth:
        return _FULL_RANGE
    # In scaled samples this dark, the padding bits hold at most a rounding error of 1.
    is_unscaled = (colors % 2 ** (MAX_BIT_DEPTH - bit_depth) > 1).any()
    return 2**bit_depth if is_unscaled else None


def _infer_level_count(max_sample: int, name: str, bit_depth: int | None) -> int:
    if bit_depth is not None and max_sample < 2**bit_depth:
        return 2**bit_depth
    if max_sample >= _MIN_FULL_RANGE_SAMPLE or max_sample == 0:
        return _FULL_RANGE
    min_bit_depth = max(max_sample.bit_length(), 8)
    if bit_depth is not None:
        raise BitDepthError(
            f"{name} has the sample value {max_sample}, which exceeds --bit-depth={bit_depth}: "
            f"give --bit-depth={min_bit_depth} or more."
        )
    raise BitDepthError(
        f"{name} has 16-bit samples of at most {max_sample}, so its range is ambiguous: give the "
        f"sensor's depth, such as --bit-depth={min_bit_depth}, or --bit-depth=16 if it is dark."
    )


def _get_pnm_maximum(image: Any) -> int:
    """Pillow passes the header's maximum to its decoder, unless that is 255 or 65535."""
    tile = image.tile[0]
    if tile.codec_name != "raw" and isinstance(tile.args, tuple):
        return int(tile.args[1])
    return _FULL_RANGE - 1 if image.mode == "I" else 255


def _get_tiff_bit_depth(image: Any) -> int:
    tags = getattr(image, "tag_v2", {})
    return int(np.max(tags.get(ExifTags.Base.BitsPerSample, MAX_BIT_DEPTH)))
