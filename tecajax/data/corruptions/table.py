"""The corruptions by name, in the benchmark's standard order."""

from collections.abc import Callable, Sequence

import numpy as np

from tecajax.data.corruptions import blur, digital, noise, weather
from tecajax.errors import InputError, check_choice

# Each function maps (float32 image in [0, 255], rng, *constants) to an unclipped image.
CORRUPTIONS: dict[str, Callable[..., np.ndarray]] = {
    "gaussian_noise": noise.add_gaussian_noise,
    "shot_noise": noise.add_shot_noise,
    "impulse_noise": noise.add_impulse_noise,
    "defocus_blur": blur.apply_defocus_blur,
    "glass_blur": blur.apply_glass_blur,
    "motion_blur": blur.apply_motion_blur,
    "zoom_blur": blur.apply_zoom_blur,
    "snow": weather.add_snow,
    "frost": weather.add_frost,
    "fog": weather.add_fog,
    "brightness": digital.increase_brightness,
    "contrast": digital.reduce_contrast,
    "elastic_transform": digital.apply_elastic_transform,
    "pixelate": digital.pixelate_image,
    "jpeg_compression": digital.apply_jpeg_compression,
    "speckle_noise": noise.add_speckle_noise,
    "gaussian_blur": blur.apply_gaussian_blur,
    "spatter": weather.add_spatter,
    "saturate": digital.adjust_saturation,
}
STANDARD = tuple(CORRUPTIONS)[:15]
EXTRA = tuple(CORRUPTIONS)[15:]  # For tuning, which keeps the standard ones held out.


def check_severity(severity: int) -> None:
    """Raises `InputError` unless `severity` is an integer in [1, 5]."""
    if severity not in range(1, 6):
        raise InputError(f"There is no severity {severity}: choose 1, 2, 3, 4 or 5.")


def parse_corruptions(text: str, additional_names: Sequence[str] = ()) -> list[str]:
    """Returns the corruption names in a comma-separated list, with groups expanded.

    Args:
      text: Corruption names and the groups "standard", "extra" and "all", separated by commas.
      additional_names: Further names to accept, such as "clean".

    Example:
      >>> parse_corruptions("fog, extra")
      ['fog', 'speckle_noise', 'gaussian_blur', 'spatter', 'saturate']
    """
    groups = {"standard": STANDARD, "extra": EXTRA, "all": STANDARD + EXTRA}
    names = [name.strip() for name in text.split(",")]
    for name in names:
        check_choice("corruption", name, [*CORRUPTIONS, *groups, *additional_names])
    return [member for name in names for member in groups.get(name, (name,))]
