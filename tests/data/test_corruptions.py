import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from tecajax import InputError
from tecajax.data.corruptions import CORRUPTIONS, STANDARD, Corruptor, blur, filters
from tecajax.data.decoding import decode_image
from tecajax.data.text_files import read_image_list
from tecajax.runtime.prefetch import prefetch_items

CORRUPTORS = {constants: Corruptor(constants) for constants in ("imagenet", "cifar")}
DETERMINISTIC = {"defocus_blur", "zoom_blur", "gaussian_blur", "brightness", "contrast"}
DETERMINISTIC |= {"pixelate", "jpeg_compression", "saturate"}


def make_noise_image(height, width):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


def test_standard_corruptions_have_the_published_order():
    assert len(CORRUPTIONS) == 19
    assert " ".join(STANDARD) == (
        "gaussian_noise shot_noise impulse_noise defocus_blur glass_blur motion_blur zoom_blur "
        "snow frost fog brightness contrast elastic_transform pixelate jpeg_compression"
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("corruption", CORRUPTIONS)
@given(
    size=st.tuples(*[st.one_of(st.integers(1, 40), st.just(131))] * 2),
    severity=st.integers(1, 5),
    constants=st.sampled_from(["imagenet", "cifar"]),
    fill=st.sampled_from([None, 0, 255]),
)
def test_shape_and_dtype_are_preserved_for_any_size_and_content(
    corruption, size, severity, constants, fill
):
    image = make_noise_image(*size) if fill is None else np.full((*size, 3), fill, np.uint8)
    image.flags.writeable = False
    result = CORRUPTORS[constants](image, corruption, severity)
    assert (result.shape, result.dtype) == (image.shape, np.uint8)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_pixels_depend_only_on_the_seed_and_the_name(corruption):
    def corrupt_image(seed, name):
        return Corruptor("cifar", seed)(make_noise_image(32, 32), corruption, 5, name)

    first = corrupt_image(0, "a")
    assert not np.array_equal(first, make_noise_image(32, 32))
    np.testing.assert_array_equal(corrupt_image(0, "a"), first)
    for other in (corrupt_image(1, "a"), corrupt_image(0, "b")):
        assert np.array_equal(other, first) == (corruption in DETERMINISTIC)


@pytest.mark.parametrize("constants", CORRUPTORS)
def test_encoded_file_decodes_to_the_corrupted_pixels(constants):
    arguments = (make_noise_image(20, 30), "snow", 3, "name")
    file = io.BytesIO(CORRUPTORS[constants].to_file(*arguments))
    np.testing.assert_array_equal(Image.open(file), CORRUPTORS[constants](*arguments))


@given(st.integers(1, 14), st.integers(1, 14), st.integers(1, 4))
def test_glass_source_indices_match_the_sequential_loop(height, width, radius):
    offsets = np.random.default_rng(height).integers(-radius, radius, (2, height, width))
    pixels = np.arange(height * width).reshape(height, width)
    for y in range(height - radius, radius, -1):
        for x in range(width - radius, radius, -1):
            pixels[y, x] = pixels[y + offsets[0, y, x], x + offsets[1, y, x]]
    np.testing.assert_array_equal(
        blur.compute_glass_source_indices(offsets, radius), pixels.ravel()
    )


@given(st.integers(8, 40), st.sampled_from([1, 1.03, 1.24, 2.25, 4.5]))
def test_zoom_matches_scipy(size, factor):
    x = ndimage.gaussian_filter(make_noise_image(size, size)[..., 0].astype(np.float32), 2)
    crop_size = int(np.ceil(size / factor))
    start = (size - crop_size) // 2
    enlarged = ndimage.zoom(
        x[start:, start:][:crop_size, :crop_size], factor, order=1, mode="nearest"
    )
    trim = (len(enlarged) - size) // 2
    expected = enlarged[trim:, trim:][:size, :size]
    np.testing.assert_allclose(filters.zoom_center(x, factor), expected, atol=0.5)


def test_motion_filter_is_one_sided():
    point = np.zeros((9, 9), np.float32)
    point[4, 6] = 255
    weights = np.exp(-(np.arange(5) ** 2) / 8)
    expected = np.zeros((9, 9))
    expected[4, 6:1:-1] = np.round(255 * weights / weights.sum())
    np.testing.assert_array_equal(filters.filter_motion(point, 2, 2, 0), expected)


@pytest.mark.parametrize(
    ("corruption", "pixel", "expected"),
    [
        ("brightness", (100, 50, 0), (176, 88, 0)),  # V + 0.3
        ("brightness", (0, 0, 0), (76, 76, 76)),
        ("saturate", (100, 100, 100), (100, 80, 80)),  # Grey turns red.
        ("saturate", (200, 180, 160), (200, 130, 60)),  # 2.5 S + 0.2
        ("contrast", (10, 20, 30), (10, 20, 30)),
        ("gaussian_blur", (10, 20, 255), (10, 20, 255)),
    ],
)
def test_uniform_colors_give_the_analytic_result(corruption, pixel, expected):
    result = CORRUPTORS["cifar"](np.full((8, 8, 3), pixel, np.uint8), corruption, 5)
    np.testing.assert_array_equal(result, np.broadcast_to(expected, result.shape))


@pytest.mark.parametrize(
    ("corruption", "std"),
    [
        ("gaussian_noise", 25.5),
        ("shot_noise", 255 * (0.5 / 50) ** 0.5),
        ("speckle_noise", 25.6),
        ("impulse_noise", 127.5 * 0.07**0.5),
    ],
)
def test_noise_has_the_expected_standard_deviation(corruption, std):
    result = CORRUPTORS["cifar"](np.full((128, 128, 3), 128, np.uint8), corruption, 5)
    assert result.std() == pytest.approx(std, rel=0.03)


def test_frost_dir_replaces_the_procedural_textures(tmp_path):
    with pytest.raises(InputError, match=r"lacks frost1\.png"):
        Corruptor(frost_dir=tmp_path)
    for name in ("frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg"):
        Image.new("RGB", (50, 40), (200, 200, 200)).save(tmp_path / name)
    corruptor = Corruptor("cifar", frost_dir=tmp_path)
    assert (corruptor(np.full((32, 32, 3), 100, np.uint8), "frost", 5) == 165).all()
    assert corruptor.describe()["frost"] == "original"
    assert CORRUPTORS["cifar"].describe()["frost"] == "own texture"


@pytest.mark.photos
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_statistics_match_the_reference_implementation(data_directory, corruption):
    names = read_image_list(data_directory / "imagenet-val-640.txt")[:64]
    corruptor = Corruptor(frost_dir=data_directory / "frost")
    with (data_directory / "corruption-statistics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["corruption"] == corruption]
    assert len(rows) == 5
    for row in rows:

        def compute_metrics(name, severity=row["severity"]):
            clean = decode_image(data_directory / "imagenet-val" / name)
            x = corruptor(clean, corruption, int(severity), name).astype(np.float32)
            gradient = np.mean([np.abs(np.diff(x, axis=axis)).mean() for axis in (0, 1)])
            return x.mean(), np.sqrt(np.square(x - clean).mean()), gradient

        means = np.mean(list(prefetch_items(compute_metrics, names, 2)), axis=0)
        for key, actual in zip(("mean_pixel", "rms_change", "mean_gradient"), means, strict=True):
            tolerance = 4 * float(row[f"{key}_sd"]) + 0.02 * float(row[key])
            assert abs(actual - float(row[key])) <= tolerance, (row["severity"], key)
