import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, PngImagePlugin

from tecajax.data.bit_depth import BitDepthError
from tecajax.data.decoding import UnreadableImageError, decode_image

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
COLOR = np.dstack([GREY, GREY // 2, 255 - GREY])
FILE_TYPES = [("png", GREY), ("tif", GREY), ("pgm", GREY)]
FILE_TYPES += [("png", COLOR), ("tif", COLOR), ("ppm", COLOR)]


def widen_samples(pixels, bit_depth):
    return np.round(pixels / 255 * (2**bit_depth - 1)).astype(np.uint16)


def write_samples(path, samples):
    channels = [2, 1, 0, 3][: samples.shape[2]] if samples.ndim == 3 else slice(None)
    cv2.imwrite(path, samples[..., channels])
    return path


def assert_decodes_to(path, expected, bit_depth=None):
    expected = np.asarray(Image.fromarray(expected).convert("RGB"))
    np.testing.assert_array_equal(decode_image(path, bit_depth), expected)


@given(file_type=st.sampled_from(FILE_TYPES), bit_depth=st.sampled_from([8, 10, 12, 14]))
def test_undeclared_depth_requires_the_flag(tmp_path, file_type, bit_depth):
    suffix, pixels = file_type
    path = write_samples(tmp_path / f"frame.{suffix}", widen_samples(pixels, bit_depth))
    with pytest.raises(BitDepthError, match=f"--bit-depth={bit_depth}"):
        decode_image(path)
    with pytest.raises(BitDepthError, match=f"exceeds --bit-depth={bit_depth - 1}"):
        decode_image(path, bit_depth - 1)
    assert_decodes_to(path, pixels, bit_depth)
    assert_decodes_to(path, np.uint8(widen_samples(pixels, bit_depth) >> 8), 16)


@pytest.mark.parametrize(("suffix", "pixels"), FILE_TYPES)
def test_full_range_samples_ignore_the_flag(tmp_path, suffix, pixels):
    path = write_samples(tmp_path / f"frame.{suffix}", widen_samples(pixels, 16))
    assert_decodes_to(path, pixels)
    assert_decodes_to(path, pixels, 10)


@given(magic=st.sampled_from(["P2", "P3", "P5", "P6"]), bit_depth=st.integers(9, 15))
def test_pnm_maximum_declares_the_depth(tmp_path, magic, bit_depth):
    pixels = GREY if magic in ("P2", "P5") else COLOR
    samples = widen_samples(pixels, bit_depth)
    body = samples.astype(">u2").tobytes()
    if magic in ("P2", "P3"):
        body = " ".join(map(str, samples.ravel())).encode() + b"\n"
    header = f"{magic}\n# A comment\n6 4\n{2**bit_depth - 1}\n".encode()
    (tmp_path / "frame.pnm").write_bytes(header + body)
    assert_decodes_to(tmp_path / "frame.pnm", pixels)


@given(bit_depth=st.integers(9, 14), stored_depth=st.sampled_from([None, 16]))
def test_sbit_declares_the_depth_of_scaled_and_unscaled_samples(tmp_path, bit_depth, stored_depth):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"sBIT", bytes([bit_depth]))
    samples = widen_samples(GREY, stored_depth or bit_depth)
    Image.fromarray(samples).save(tmp_path / "frame.png", pnginfo=chunks)
    assert_decodes_to(tmp_path / "frame.png", GREY)


def test_sbit_is_ambiguous_for_samples_that_could_be_scaled_and_dark(tmp_path):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"sBIT", bytes([12]))
    Image.fromarray(np.uint16(GREY) << 4).save(tmp_path / "frame.png", pnginfo=chunks)
    with pytest.raises(BitDepthError, match="ambiguous"):
        decode_image(tmp_path / "frame.png")


def test_16_bit_transparency_is_composited_on_white(tmp_path):
    samples = widen_samples(np.dstack([0 * COLOR, 255 - GREY]), 16)
    assert_decodes_to(write_samples(tmp_path / "sketch.png", samples), GREY)
    Image.fromarray(widen_samples(GREY, 16)).save(tmp_path / "key.png", transparency=0)
    assert_decodes_to(tmp_path / "key.png", np.where(GREY == 0, 255, GREY))


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_orientation_is_applied_to_16_bit_files(tmp_path, suffix):
    exif, path = Image.Exif(), tmp_path / f"frame.{suffix}"
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(widen_samples(GREY, 16))).save(path, exif=exif)
    assert_decodes_to(path, GREY)


@pytest.mark.parametrize(("suffix", "pixels"), FILE_TYPES)
def test_truncated_file_is_unreadable(tmp_path, suffix, pixels):
    path = write_samples(tmp_path / f"frame.{suffix}", widen_samples(pixels, 16))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UnreadableImageError):
        decode_image(path)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("bit_depth", [10, 16])
def test_planar_tiff_is_decoded_correctly_or_refused(tmp_path, compression, bit_depth):
    path, planes = tmp_path / "scan.tif", widen_samples(COLOR, bit_depth).transpose(2, 0, 1)
    tifffile.imwrite(path, planes, photometric="rgb", planarconfig=2, compression=compression)
    if compression and bit_depth == 16:
        assert_decodes_to(path, COLOR)
    else:
        with pytest.raises(UnreadableImageError, match="save interleaved samples"):
            decode_image(path, bit_depth)
