"""Applies corruptions as the published data sets did, with a random stream for each image."""

import functools
import hashlib
import io
import os
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from tecajax.data.corruptions import frost_textures
from tecajax.data.corruptions.constants import CONSTANTS
from tecajax.data.corruptions.digital import encode_image
from tecajax.data.corruptions.filters import to_uint8
from tecajax.data.corruptions.table import CORRUPTIONS, check_severity
from tecajax.errors import InputError, check_choice

_FINAL_JPEG_QUALITY = 85
_CIFAR_FROST_SCALE = 0.2
_MAX_IMAGE_SIZE = 8192  # Fog allocates a square map of the larger dimension.


class Corruptor:
    """Corrupts uint8 RGB images of any size.

    The pixels depend on the seed, the corruption, the severity and the image's name alone, so
    neither the order of the images nor the number of workers can change them.

    Args:
      constants: The published constants to use: "imagenet", which adds a final JPEG compression, or
        "cifar".
      seed: The integer that seeds all random sampling, together with the arguments of each call.
      frost_dir: The directory of ImageNet-C's five frost photos, or `None` for procedural textures.

    Example:
      >>> image = np.full((32, 32, 3), 100, np.uint8)
      >>> int(Corruptor("cifar")(image, "brightness", 5).max())
      176
    """

    def __init__(
        self, constants: str = "imagenet", seed: int = 0, frost_dir: Path | None = None
    ) -> None:
        check_choice("constants", constants, CONSTANTS)
        self.constants, self.seed = constants, seed
        self._original_frost = frost_dir and frost_textures.read_original_textures(Path(frost_dir))

    def __call__(
        self, image: np.ndarray, corruption: str, severity: int, name: str = ""
    ) -> np.ndarray:
        """Returns the corrupted image, with the shape and dtype of `image`.

        Args:
          image: A uint8 array of shape (height, width, 3), with both sizes in [1, 8192].
          corruption: One of the 19 keys of `CORRUPTIONS`, such as "gaussian_noise".
          severity: The severity level, an integer in [1, 5].
          name: A string that identifies the image. Equal names give equal random samples.
        """
        if self.constants == "cifar":
            return self._corrupt_image(image, corruption, severity, name)
        return np.asarray(Image.open(io.BytesIO(self.to_file(image, corruption, severity, name))))

    def to_file(self, image: np.ndarray, corruption: str, severity: int, name: str = "") -> bytes:
        """Returns a JPEG (ImageNet) or PNG (CIFAR) file that decodes to the corrupted image.

        The arguments are those of `__call__`.
        """
        corrupted = self._corrupt_image(image, corruption, severity, name)
        if self.constants == "cifar":
            return encode_image(corrupted, "PNG")
        return encode_image(corrupted, "JPEG", quality=_FINAL_JPEG_QUALITY)

    def describe(self) -> dict[str, str]:
        """Returns the provenance of the corrupted images, as results record it."""
        frost = "original" if self._original_frost else "own texture"
        return {"corruptions": "generated", "constants": self.constants, "frost": frost}

    def hash_frost_textures(self) -> str | None:
        """Returns `None` for the procedural textures, which are constant."""
        if not self._original_frost:
            return None
        return hashlib.sha256(b"".join(t.tobytes() for t in self._original_frost)).hexdigest()[:16]

    def _corrupt_image(
        self, image: np.ndarray, corruption: str, severity: int, name: str
    ) -> np.ndarray:
        check_choice("corruption", corruption, CORRUPTIONS)
        check_severity(severity)
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
            raise InputError(f"Corruptions take uint8 (H, W, 3), not {image.dtype} {image.shape}.")
        if max(image.shape) > _MAX_IMAGE_SIZE:
            subject = name or "The image"
            raise InputError(f"{subject} is over {_MAX_IMAGE_SIZE} pixels long: resize it.")
        identity = os.fsencode(f"{self.seed}/{corruption}/{severity}/{name}")
        rng = np.random.default_rng(int.from_bytes(hashlib.sha256(identity).digest()[:16]))
        apply = CORRUPTIONS[corruption]
        constants = CONSTANTS[self.constants][corruption][severity - 1]
        options = {"textures": self._frost_textures} if corruption == "frost" else {}
        return to_uint8(apply(image.astype(np.float32, order="C"), rng, *constants, **options))

    @functools.cached_property
    def _frost_textures(self) -> list[np.ndarray]:
        scale = _CIFAR_FROST_SCALE if self.constants == "cifar" else 1
        textures = self._original_frost or frost_textures.generate_textures()
        return [cv2.resize(texture, None, fx=scale, fy=scale) for texture in textures]
