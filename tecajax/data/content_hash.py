"""Hashes every image of a set, so that a changed image makes a different experiment."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from tecajax.data.image_set import ImageSet


def hash_contents(images: ImageSet) -> str:
    """Hashes the names and the stored bytes of `images`, without decoding any file or record."""
    if images.root is not None:
        return hash_files(images.root, images.names)
    read_record = images.read_record or (lambda name: images.read(name).image.tobytes())
    digest = hashlib.sha256(os.fsencode("\0".join(images.names)))
    for name in images.names:
        digest.update(read_record(name))
    return f"{len(images)} records, {digest.hexdigest()[:16]}"


def hash_files(root: Path, names: Sequence[str]) -> str:
    """Hashes `names` and their files below `root`. An unreadable file counts as a zero byte."""
    digest = hashlib.sha256(os.fsencode("\0".join(names)))
    for name in names:
        try:
            with (root / name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError:
            digest.update(b"\0")
    return f"{len(names)} files, {digest.hexdigest()[:16]}"
