import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from tecajax.data.decoding import UnreadableImageError, decode_image
from tests.files import save_image

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
RGB = np.dstack([GREY] * 3)
GRADIENT = np.dstack([np.add.outer(np.arange(32), 3 * np.arange(64)).astype(np.uint8)] * 3)


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.Base.XResolution] = 72.0
    exif[ExifTags.Base.Make] = "camera maker"
    return exif


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK"])
def test_color_modes_decode_to_the_same_pixels(tmp_path, mode):
    Image.fromarray(GREY).convert(mode).save(tmp_path / "photo.JPG", "TIFF")
    np.testing.assert_array_equal(decode_image(tmp_path / "photo.JPG"), RGB)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg", "avif", "heic"])
def test_exif_orientation_is_applied_once(tmp_path, suffix):
    path = tmp_path / f"photo.{suffix}"
    Image.fromarray(np.rot90(GRADIENT)).save(path, exif=make_exif(6).tobytes(), quality=95)
    np.testing.assert_allclose(decode_image(path).astype(int), GRADIENT, atol=6)


@settings(max_examples=100)
@given(
    suffix=st.sampled_from(["jpg", "png", "webp", "heic", "avif"]),
    edits=st.dictionaries(st.integers(6, 75), st.integers(0, 255), min_size=1, max_size=4),
)
def test_damaged_exif_does_not_prevent_decoding(tmp_path, suffix, edits):
    exif, path = bytearray(make_exif(6).tobytes()), tmp_path / f"photo.{suffix}"
    for offset, value in edits.items():
        exif[offset] = value
    if suffix in ("heic", "avif"):  # These encoders parse the EXIF data, so it is damaged later.
        Image.fromarray(GRADIENT).save(path, exif=make_exif(1).tobytes())
        content = bytearray(path.read_bytes())
        start = content.index(b"MM\0*")
        content[start : start + 50] = exif[6:56]
        path.write_bytes(content)
    else:
        Image.fromarray(GRADIENT).save(path, exif=bytes(exif))
    assert decode_image(path).mean() == pytest.approx(GRADIENT.mean(), abs=1)


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGBA", "png"), ("LA", "png"), ("RGBA", "tif"), ("RGBA", "webp")]
)
def test_alpha_is_composited_on_white(tmp_path, mode, suffix):
    image = Image.fromarray(np.dstack([0 * RGB, 255 - GREY])).convert(mode)
    image.save(tmp_path / f"sketch.{suffix}", lossless=True)
    np.testing.assert_array_equal(decode_image(tmp_path / f"sketch.{suffix}"), RGB)


@pytest.mark.parametrize(("mode", "suffix"), [("P", "gif"), ("P", "png"), ("L", "png")])
def test_transparent_color_becomes_white(tmp_path, mode, suffix):
    Image.fromarray(GREY).convert(mode).save(tmp_path / f"icon.{suffix}", transparency=0)
    expected = np.where(RGB == 0, 255, RGB)
    np.testing.assert_array_equal(decode_image(tmp_path / f"icon.{suffix}"), expected)


@pytest.mark.parametrize("suffix", ["gif", "png", "tif", "webp", "heic"])
def test_multi_frame_file_is_rejected(tmp_path, suffix):
    first, *others = (Image.fromarray(np.roll(GRADIENT, 9 * shift, 1)) for shift in range(3))
    first.save(tmp_path / f"stack.{suffix}", save_all=True, append_images=others)
    with pytest.raises(UnreadableImageError, match="has 3 frames"):
        decode_image(tmp_path / f"stack.{suffix}")


def test_previews_and_gain_maps_are_not_frames(tmp_path):
    image, preview = Image.fromarray(GRADIENT), Image.fromarray(RGB)
    image.save(tmp_path / "phone.jpg", "MPO", save_all=True, append_images=[preview])
    preview = Image.fromarray(RGB)
    preview.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    image = Image.fromarray(GRADIENT)
    image.save(tmp_path / "scan.tif", save_all=True, append_images=[preview])
    for name in ("phone.jpg", "scan.tif"):
        np.testing.assert_allclose(decode_image(tmp_path / name).astype(int), GRADIENT, atol=6)


def test_camera_raw_file_is_rejected(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "photo.NEF", "TIFF")
    with pytest.raises(UnreadableImageError, match="camera raw"):
        decode_image(tmp_path / "photo.NEF")


@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.95])
def test_truncated_file_is_named_in_the_error(tmp_path, kept_fraction):
    path = save_image(tmp_path / "cut.jpg", np.tile(RGB, (20, 20, 1)))
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(UnreadableImageError, match=r"cut\.jpg"):
        decode_image(path)
