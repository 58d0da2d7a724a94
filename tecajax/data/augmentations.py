"""Training augmentations. Each takes a random generator and a uint8 RGB image.

AugMix, PRIME and Noise2Net return float pixels of the same shape. They apply neither a test
corruption nor an approximation of one, except for the four operations of `extended` AugMix.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageEnhance, ImageOps

_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
_BILINEAR = Image.Resampling.BILINEAR
_AUGMIX_SEVERITY = 3
_PHOTOMETRIC_OPERATIONS = ("autocontrast", "equalize", "posterize", "solarize")
_GEOMETRIC_OPERATIONS = ("rotate", "shear_x", "shear_y", "translate_x", "translate_y")
_ENHANCE_OPERATIONS: dict[str, Callable[[Image.Image], Any]] = {
    "color": ImageEnhance.Color,
    "contrast": ImageEnhance.Contrast,
    "brightness": ImageEnhance.Brightness,
    "sharpness": ImageEnhance.Sharpness,
}


def shift_and_flip_image(rng: Generator, image: np.ndarray, max_shift: int = 4) -> np.ndarray:
    """Translates by up to `max_shift` pixels with zero padding, and flips with probability 0.5."""
    (top, left), (height, width) = rng.integers(2 * max_shift + 1, size=2), image.shape[:2]
    padded = cv2.copyMakeBorder(
        image, max_shift, max_shift, max_shift, max_shift, cv2.BORDER_CONSTANT, value=0
    )
    return padded[top : top + height, left : left + width][:, :: rng.choice((1, -1))]


def crop_and_flip_image(
    rng: Generator, image: np.ndarray, size: int, area_range: tuple[float, float]
) -> np.ndarray:
    """Returns a random resized crop, flipped horizontally with probability 0.5.

    Args:
      rng: The source of randomness.
      image: A uint8 array of shape (height, width, 3).
      size: The height and width of the result in pixels, at least 1.
      area_range: The minimum and maximum fraction of the image's area to crop, in (0, 1].
    """
    crop_area = rng.uniform(*area_range) * image.shape[0] * image.shape[1]
    aspect = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
    height = min(image.shape[0], math.sqrt(crop_area / aspect))
    width = min(image.shape[1], math.sqrt(crop_area * aspect))
    top, left = rng.uniform(0, image.shape[0] - height), rng.uniform(0, image.shape[1] - width)
    box = (left, top, left + width, top + height)
    crop = Image.fromarray(image).resize((size, size), _BILINEAR, box)
    return np.asarray(crop)[:, :: rng.choice((1, -1))]


def apply_domainbed_augmentation(rng: Generator, image: np.ndarray, size: int) -> np.ndarray:
    """Applies DomainBed's crop to `size` pixels, flip, colour jitter and random greyscale."""
    pil_image = Image.fromarray(crop_and_flip_image(rng, image, size, (0.7, 1)))
    enhancers = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)
    for index, amount in zip(rng.permutation(4), rng.uniform(-0.3, 0.3, 4), strict=True):
        if index < len(enhancers):
            pil_image = enhancers[index](pil_image).enhance(1 + amount)
        else:
            hue, *rest = pil_image.convert("HSV").split()
            shifted_hue = hue.point(((np.arange(256) + int(255 * amount)) % 256).tolist())
            pil_image = Image.merge("HSV", [shifted_hue, *rest]).convert("RGB")
    return np.asarray(pil_image.convert("L").convert("RGB") if rng.random() < 0.1 else pil_image)


def apply_augmix(
    rng: Generator, image: np.ndarray, *, aligned: bool = False, extended: bool = False
) -> np.ndarray:
    """Mixes the image with three random chains of AugMix's operations, of which there are nine.

    Args:
      rng: The source of randomness.
      image: A uint8 array of shape (height, width, 3).
      aligned: Whether to omit the five geometric operations, so that no pixel moves.
      extended: Whether to add colour, contrast, brightness and sharpness, which makes 13. These
        four overlap ImageNet-C's corruptions.

    Reference: Hendrycks et al., "AugMix", ICLR 2020.
    """
    operations = _PHOTOMETRIC_OPERATIONS + (() if aligned else _GEOMETRIC_OPERATIONS)
    operations += tuple(_ENHANCE_OPERATIONS) if extended else ()

    def apply_chain(depth: int) -> np.ndarray:
        pil_image = Image.fromarray(image)
        for name in rng.choice(operations, depth):
            level = rng.uniform(0.1, _AUGMIX_SEVERITY)
            pil_image = _apply_augmix_operation(pil_image, name, level, rng.choice((1, -1)))
        return _to_float(np.asarray(pil_image))

    return _mix_chains(rng, _to_float(image), apply_chain)


def _apply_augmix_operation(image: Image.Image, name: str, level: float, sign: int) -> Image.Image:
    if name in _ENHANCE_OPERATIONS:
        return _ENHANCE_OPERATIONS[name](image).enhance(0.1 + 0.18 * level)
    match name:
        case "autocontrast":
            return ImageOps.autocontrast(image)
        case "equalize":
            return ImageOps.equalize(image)
        case "posterize":
            return ImageOps.posterize(image, 4 - int(0.4 * level))
        case "solarize":
            return ImageOps.solarize(image, 256 - int(25.6 * level))
        case "rotate":
            return image.rotate(sign * int(3 * level), _BILINEAR)
    shear = sign * 0.03 * level
    right, down = (sign * int(level * size / 30) for size in image.size)
    matrices: dict[str, Sequence[float]] = {
        "shear_x": (1, shear, 0, 0, 1, 0),
        "shear_y": (1, 0, 0, shear, 1, 0),
        "translate_x": (1, 0, right, 0, 1, 0),
        "translate_y": (1, 0, 0, 0, 1, down),
    }
    return image.transform(image.size, Image.Transform.AFFINE, matrices[name], _BILINEAR)


def apply_prime(rng: Generator, image: np.ndarray) -> np.ndarray:
    """Applies PRIME's random filters and colour curves, without its misaligning spatial warp.

    Reference: Modas et al., "PRIME", ECCV 2022.
    """
    original = _to_float(image)

    def apply_chain(depth: int) -> np.ndarray:
        pixels = original
        for _ in range(depth):
            primitive = _apply_random_filter if rng.random() < 0.5 else _apply_random_curves
            pixels = primitive(rng, pixels).clip(0, 1)
        return pixels

    return _mix_chains(rng, original, apply_chain)


def _apply_random_filter(rng: Generator, pixels: np.ndarray) -> np.ndarray:
    kernel = rng.normal(0, rng.uniform(0, 4), (3, 3))
    kernel[1, 1] += 1
    return cv2.filter2D(pixels, -1, kernel, borderType=cv2.BORDER_CONSTANT)


def _apply_random_curves(rng: Generator, pixels: np.ndarray) -> np.ndarray:
    max_frequency = int(rng.integers(1, 501))
    min_frequency = int(rng.integers(1, max_frequency + 1))
    frequencies = np.arange(min_frequency, max_frequency + 1, dtype=np.float32)[:20]
    amplitudes = rng.normal(0, math.sqrt(rng.uniform(0, 0.05)), (len(frequencies), 3, 1))
    planes = pixels.reshape(-1, 3).T.copy()
    waves = np.sin(np.pi * frequencies[:, None, None] * planes) * amplitudes.astype(np.float32)
    return pixels + waves.sum(0).T.reshape(pixels.shape)


def _mix_chains(
    rng: Generator, original: np.ndarray, apply_chain: Callable[[int], np.ndarray]
) -> np.ndarray:
    weights = rng.dirichlet((1, 1, 1))
    mixed = sum(float(weight) * apply_chain(int(rng.integers(1, 4))) for weight in weights)
    mixture_weight = rng.random()
    return (1 - mixture_weight) * original + mixture_weight * mixed


def apply_noise2net(rng: Generator, image: np.ndarray) -> np.ndarray:
    """Applies four residual blocks with random weights and shapes. The result is not clipped.

    Reference: Hendrycks et al., "The Many Faces of Robustness", ICCV 2021 (DeepAugment).
    """
    # Each block removes any offset by instance normalisation, so the mean is not subtracted.
    x = (_to_float(image) / _IMAGENET_STD).transpose(2, 0, 1)
    strength = rng.uniform(0.375, 0.75)
    for _ in range(4):
        groups = np.split(_apply_random_layer(rng, x, 64).clip(0), 4)
        for index in range(3):
            inputs = groups[index] + (groups[index - 1] if index else 0)
            size, dilation = rng.choice((1, 3)), int(rng.integers(1, 4))
            groups[index] = _apply_random_layer(rng, inputs, 16, size, dilation).clip(0)
        x = x + strength * _apply_random_layer(rng, np.concatenate(groups), 3)
    return x.transpose(1, 2, 0) * _IMAGENET_STD


def _apply_random_layer(
    rng: Generator, x: np.ndarray, channels: int, size: int = 1, dilation: int = 1
) -> np.ndarray:
    """Applies a random convolution to a CHW image, then instance normalisation."""
    _, height, width = x.shape
    if size == 3:
        x = np.pad(x, ((0, 0), (dilation, dilation), (dilation, dilation)))
        offsets = dilation * np.array(list(np.ndindex(3, 3)))
        x = np.concatenate([x[:, i : i + height, j : j + width] for i, j in offsets])
    weights = rng.uniform(-1, 1, (channels, len(x))).astype(np.float32) / math.sqrt(len(x))
    y = weights @ x.reshape(len(x), -1)
    y -= y.mean(1, keepdims=True)
    y /= np.sqrt(np.vecdot(y, y)[:, None] / y.shape[1] + 1e-5)
    return y.reshape(channels, height, width)


def _to_float(image: np.ndarray) -> np.ndarray:
    return image.astype(np.float32) / 255
