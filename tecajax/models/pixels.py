"""Validates and converts the library's image format: NHWC, as uint8 or as floats in [0, 1]."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tecajax.errors import InputError

# Resampling overshoots [0, 1] a little. Normalised or 0..255 images overshoot it by far more.
_MIN_PIXEL, _MAX_PIXEL = -0.25, 1.25
_MAX_BLANK_RANGE = 2.5 / 255


def check_images(images: Any) -> Any:
    """Returns `images` as an array, after checking its shape, dtype and, unless traced, range."""
    if not isinstance(images, jax.Array):
        try:
            images = np.asarray(images)
        except ValueError as error:
            raise InputError("The images differ in shape: stack them in one NHWC array.") from error
    shape = images.shape
    if len(shape) != 4 or 0 in shape:
        hint = " For one image, pass image[None]." if len(shape) == 3 else ""
        raise InputError(
            f"Images must be a non-empty batch of shape (N, H, W, C), not {shape}.{hint}"
        )
    if shape[1] in (1, 3) and shape[3] not in (1, 3):
        raise InputError(
            f"Images of shape {shape} look like NCHW: pass images.transpose(0, 2, 3, 1)."
        )
    if images.dtype == np.uint8:
        return images
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise InputError(
            f"Images have dtype {images.dtype}: pass uint8 in 0..255, or floats in [0, 1]."
        )
    if not isinstance(images, jax.core.Tracer):
        _check_range(images)
    return images


def _check_range(images: Any) -> None:
    xp = images.__array_namespace__()
    lows, highs = (np.asarray(f(images, axis=(1, 2, 3)), float) for f in (xp.min, xp.max))
    finite = np.isfinite(lows) & np.isfinite(highs)  # A step masks the other images.
    low, high = lows[finite].min(initial=np.inf), highs[finite].max(initial=-np.inf)
    if low >= _MIN_PIXEL and high <= _MAX_PIXEL:
        return
    remedy = "they look already normalised, so pass the pixels; the model has its own mean and std"
    if low >= _MIN_PIXEL or high > 16:
        remedy = "they look like 0..255, so divide by 255 or pass uint8"
    raise InputError(f"Float images must be in [0, 1], not [{low:.3g}, {high:.3g}]: {remedy}.")


def check_mask(mask: Any, row_count: int) -> Any:
    """Returns `mask` as `row_count` booleans. `None` means that all are true."""
    if mask is None:
        return np.ones(row_count, bool)
    mask = mask if isinstance(mask, jax.Array) else np.asarray(mask)
    if mask.shape != (row_count,):
        raise InputError(
            f"The mask has shape {mask.shape}: give one boolean per image ({row_count})."
        )
    return mask.astype(bool)


def to_pixels(images: jax.Array) -> jax.Array:
    """Converts uint8 or float images to float32 in [0, 1]."""
    pixels = images.astype(jnp.float32)
    return pixels / 255 if images.dtype == jnp.uint8 else pixels


def mask_invalid_images(images: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns float pixels and the mask of unmasked, finite, in-range images. Others are zeroed."""
    pixels = to_pixels(images)
    if images.dtype != jnp.uint8:
        mask &= ((pixels >= _MIN_PIXEL) & (pixels <= _MAX_PIXEL)).all((1, 2, 3))
    return jnp.where(mask[:, None, None, None], pixels, 0), mask


def is_non_blank(pixels: jax.Array) -> jax.Array:
    """Returns, per image, whether any channel's range exceeds that of a blank frame."""
    value_range = pixels.max(1).max(1) - pixels.min(1).min(1)  # XLA vectorises single axes.
    return (value_range > _MAX_BLANK_RANGE).any(-1)


def pad_batch(images: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Pads a short batch with zeros, so that it reuses the program compiled for full batches.

    Args:
      images: An NHWC batch of any dtype.
      rows: The batch size to pad to, at least `len(images)`.

    Returns:
      The padded images, and a mask that is true for the original ones, both for `adapt_step`.

    Example:
      >>> images, mask = pad_batch(np.ones((3, 8, 8, 3), np.uint8), 4)
      >>> images.shape, mask.tolist()
      ((4, 8, 8, 3), [True, True, True, False])
    """
    if len(images) > rows:
        raise InputError(f"A batch of {len(images)} images cannot be padded to {rows}: split it.")
    padding = [(0, rows - len(images))] + [(0, 0)] * (np.ndim(images) - 1)
    return np.pad(images, padding), np.arange(rows) < len(images)
