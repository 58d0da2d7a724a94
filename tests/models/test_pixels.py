import jax
import numpy as np
import pytest

import tecajax
from tests import toy

IMAGES = toy.STREAM[0]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (IMAGES.transpose(0, 3, 1, 2), "NCHW"),
        (IMAGES[0], r"image\[None\]"),
        (IMAGES[:0], "non-empty"),
        ([IMAGES[0], IMAGES[1, :8]], "differ in shape"),
        (IMAGES.astype(np.float32), "divide by 255"),
        (jax.numpy.asarray(IMAGES, float), "divide by 255"),
        ((IMAGES / 255 - 0.45) / 0.22, "already normalised"),
        (IMAGES / 127.5 - 1, "already normalised"),
        (IMAGES.astype(np.int64), "dtype int64"),
        (np.zeros((2, 16, 16, 4), np.uint8), r"cannot take images of shape \(16, 16, 4\)"),
    ],
)
def test_invalid_images_raise_a_one_line_error(images, message):
    with pytest.raises(tecajax.InputError, match=message) as caught:
        tecajax.adapt_step(toy.init_case("bn_adapt"), images)
    assert "\n" not in str(caught.value)


def test_mask_of_wrong_length_is_rejected():
    with pytest.raises(tecajax.InputError, match="one boolean per image"):
        tecajax.adapt_step(toy.init_case("bn_adapt"), IMAGES, np.ones(3, bool))


@pytest.mark.parametrize("images", [IMAGES / 255, list(IMAGES), jax.numpy.asarray(IMAGES) / 255])
def test_equivalent_image_formats_give_the_same_logits(images):
    expected = toy.EXPECTED["bn_adapt"]["logits"]["0"]
    toy.assert_close(tecajax.predict(toy.init_case("bn_adapt"), images), expected)


def test_traced_out_of_range_images_are_invalid_and_skip_the_update():
    _, info = jax.jit(tecajax.adapt_step)(toy.init_case("tent_adam"), IMAGES.astype(np.float32))
    assert not info.valid.any() and not info.updated and not info.logits.any()
