import numpy as np
import pytest
from PIL import Image

from tecajax.errors import InputError
from tecajax.models import preprocessing
from tecajax.models.model import ModelMetadata
from tecajax.models.preprocessing import preprocess_image, resize_and_crop, resize_if_needed


def draw_image(*shape):
    return np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)


def test_only_resize_if_needed_skips_an_image_of_the_input_size():
    image = draw_image(224, 224)
    assert resize_if_needed(image, 224) is image
    enlarged = np.asarray(Image.fromarray(image).resize((256, 256), Image.Resampling.BILINEAR))
    np.testing.assert_array_equal(resize_and_crop(image, 224, 0.875), enlarged[16:240, 16:240])


@pytest.mark.parametrize(
    ("settings", "resized_size", "offset"),
    [
        ({"crop_fraction": 0.95, "resize_rounding": "floor"}, (47, 33), (8, 0)),
        (
            {"crop_fraction": 0.95, "resize_rounding": "floor", "crop_rounding": "floor"},
            (47, 33),
            (7, 0),
        ),
        ({"crop_fraction": 0.8, "crop_mode": "squash"}, (40, 40), (4, 4)),
    ],
)
def test_preprocess_image_follows_metadata(settings, resized_size, offset):
    metadata, image = (
        ModelMetadata(input_size=32, interpolation="bicubic", **settings),
        draw_image(70, 100),
    )
    resized = np.asarray(Image.fromarray(image).resize(resized_size, Image.Resampling.BICUBIC))
    output = preprocess_image(image, metadata)
    np.testing.assert_array_equal(output, resized[offset[1] :, offset[0] :][:32, :32])
    assert preprocess_image(output, metadata) is output


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("shape", [(1, 200_000), (200_000, 1)])
def test_extreme_aspect_ratio_resizes_only_the_crop_region(crop_mode, shape, monkeypatch):
    resize = Image.Image.resize

    def check_and_resize(image, size, *arguments):
        assert size[0] * size[1] <= 256**2
        return resize(image, size, *arguments)

    monkeypatch.setattr(Image.Image, "resize", check_and_resize)
    metadata = ModelMetadata(input_size=224, crop_fraction=0.875, crop_mode=crop_mode)
    assert preprocess_image(draw_image(*shape), metadata).shape == (224, 224, 3)


@pytest.mark.parametrize("crop_fraction", [0.875, 1.15])
@pytest.mark.parametrize("shape", [(9, 301), (301, 9)])
def test_region_resize_matches_full_resize(crop_fraction, shape, monkeypatch):
    metadata = ModelMetadata(input_size=32, crop_fraction=crop_fraction)
    expected = preprocess_image(draw_image(*shape), metadata)
    monkeypatch.setattr(preprocessing, "_MAX_RESIZED_PIXELS", 0)
    # The region's float32 coordinates can change the rounding of a pixel.
    np.testing.assert_allclose(
        preprocess_image(draw_image(*shape), metadata).astype(int), expected, atol=1
    )


@pytest.mark.parametrize("field", ["interpolation", "crop_mode", "crop_rounding"])
def test_unknown_metadata_value_is_rejected(field):
    with pytest.raises(InputError, match=field):
        preprocess_image(draw_image(4, 5), ModelMetadata(**{field: "other"}))


@pytest.mark.torch
@pytest.mark.parametrize("shape", [(375, 500), (501, 333), (100, 131), (256, 257)])
def test_resize_matches_torchvision_evaluation_transform(shape):
    from torchvision import transforms

    transform = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])
    np.testing.assert_array_equal(
        resize_if_needed(draw_image(*shape), 224), transform(Image.fromarray(draw_image(*shape)))
    )


@pytest.mark.parametrize("size", [96, 160, 224])
def test_default_metadata_resizes_as_training_does(size):
    image, metadata = draw_image(300, 401), ModelMetadata(input_size=size, crop_fraction=0.875)
    np.testing.assert_array_equal(preprocess_image(image, metadata), resize_if_needed(image, size))
