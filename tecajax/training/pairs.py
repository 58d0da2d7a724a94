"""Training pairs for enhancers: a clean crop and an augmented copy of it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import cv2
import numpy as np
from numpy.random import Generator

from tecajax.data import augmentations
from tecajax.data.corruptions import CORRUPTIONS, Corruptor
from tecajax.errors import check_choice
from tecajax.models.preprocessing import MAX_SMALL_IMAGE_SIZE, get_size_family, resize_if_needed

_AUGMENTATIONS: dict[str, Callable[..., np.ndarray]] = {
    "augmix": augmentations.apply_augmix,
    "augmix13": functools.partial(augmentations.apply_augmix, extended=True),
    "noise2net": augmentations.apply_noise2net,
    "prime": augmentations.apply_prime,
}
_BLIND_AUGMENTATIONS = {"augmix", "noise2net", "prime"}
_CORRUPTIONS = "corruptions"


@dataclasses.dataclass(frozen=True)
class TrainingPairSampler:
    """Samples a training pair from an image.

    Attributes:
      augmentations: The names that the rows of a batch cycle through.
      size: The classifier's input size in pixels.
      crop: The size in pixels of a photo's crop. Small images are not cropped.
      zoom: The maximum factor, at least 1, by which both crops are enlarged after the augmentation.
      aligned: Whether every pixel must have the same position in both crops.
    """

    augmentations: Sequence[str]
    size: int
    crop: int
    zoom: float
    aligned: bool

    def __post_init__(self) -> None:
        for name in self.augmentations:
            check_choice("augmentation", name, (*_AUGMENTATIONS, _CORRUPTIONS, *CORRUPTIONS))

    @property
    def is_blind(self) -> bool:
        return set(self.augmentations) <= _BLIND_AUGMENTATIONS

    def __call__(
        self, rng: Generator, image: np.ndarray, index: int, shared_rng: Generator | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the clean crop as uint8, and the augmented one as float pixels.

        Args:
          rng: The source of randomness.
          image: A uint8 array of shape (height, width, 3).
          index: Selects from `augmentations`, modulo its length.
          shared_rng: Replaces `rng` for the augmentation, so that several images can share one.
        """
        name, shared_rng = self.augmentations[index % len(self.augmentations)], shared_rng or rng
        if self.size <= MAX_SMALL_IMAGE_SIZE:
            image = resize_if_needed(image, self.size)
            clean = augmentations.shift_and_flip_image(rng, image, max_shift=2)
            return self._augment_image(rng, shared_rng, clean, name)

        crop_size = round(self.crop / (shared_rng.uniform(1, self.zoom) if self.zoom > 1 else 1))
        # Some corruptions scale with the image, so they need the full input size.
        source_size = crop_size if name in _AUGMENTATIONS else max(crop_size, self.size)
        # Objects have about the same scale in the crop as in the classifier's input.
        area = min(1.0, (source_size / self.size) ** 2)
        clean = augmentations.crop_and_flip_image(rng, image, source_size, (0.35 * area, area))
        clean, augmented = self._augment_image(rng, shared_rng, clean, name)
        top, left = rng.integers(source_size - crop_size + 1, size=2)
        window, shape = np.s_[top : top + crop_size, left : left + crop_size], (self.crop,) * 2
        return cv2.resize(clean[window], shape), cv2.resize(augmented[window], shape)

    def _augment_image(
        self, rng: Generator, shared_rng: Generator, clean: np.ndarray, name: str
    ) -> tuple[np.ndarray, np.ndarray]:
        if name in _AUGMENTATIONS:
            options = {"aligned": self.aligned} if name.startswith("augmix") else {}
            return clean, _AUGMENTATIONS[name](shared_rng, clean, **options)
        corruption = str(shared_rng.choice(list(CORRUPTIONS))) if name == _CORRUPTIONS else name
        severity = int(shared_rng.integers(1, 6, size=2).max())  # Favours high severities.
        corrupted = self._corruptor(clean, corruption, severity, str(rng.integers(2**63)))
        # A warp cannot be inverted from the image, and a pixel loss on it rewards blurring.
        is_warped = self.aligned and corruption == "elastic_transform"
        return corrupted if is_warped else clean, corrupted.astype(np.float32) / 255

    @functools.cached_property
    def _corruptor(self) -> Corruptor:
        return Corruptor(get_size_family(self.size))
