"""Identifies image files, including those in formats that tecajax cannot decode."""

from pathlib import Path

import pillow_heif
from PIL import Image

pillow_heif.register_heif_opener()

# Pillow is limited to these plugins, because others start programs or accept arbitrary bytes.
SUPPORTED_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "PPM", "AVIF", "HEIF")
_SUPPORTED_SUFFIXES = (
    *(".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jpe", ".jpeg"),
    *(".jpg", ".mpo", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
)
# Most are TIFF containers whose first image is only a preview.
CAMERA_RAW_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".nef", ".nrw"),
    *(".orf", ".pef", ".raf", ".raw", ".rw2", ".sr2", ".srw", ".x3f"),
)
UNSUPPORTED_SUFFIXES = (
    *CAMERA_RAW_SUFFIXES,
    *(".czi", ".dcm", ".dds", ".dicom", ".exr", ".fits", ".hdr", ".ico", ".j2k", ".jp2", ".jpf"),
    *(".jpx", ".jxl", ".jxr", ".nd2", ".nii", ".pam", ".pcx", ".pfm", ".psb", ".psd", ".qoi"),
    *(".sgi", ".svg", ".tga", ".xcf"),
)
# Offsets and signatures of DICOM, JPEG 2000 and JPEG XL files, which often have no suffix.
_UNSUPPORTED_SIGNATURES = ((128, b"DICM"), (4, b"jP  \r\n"), (4, b"JXL \r\n"))
_HEADER_LENGTH = 132


def is_image_file(path: Path) -> bool:
    """Checks the suffix, and then the header. A file that cannot be opened is not an image."""
    if path.name.lower().endswith(_SUPPORTED_SUFFIXES + UNSUPPORTED_SUFFIXES):
        return True
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER_LENGTH)
        if any(header.startswith(magic, offset) for offset, magic in _UNSUPPORTED_SIGNATURES):
            return True
        with Image.open(path, formats=SUPPORTED_FORMATS):
            return True
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        return isinstance(error, Image.DecompressionBombError)
